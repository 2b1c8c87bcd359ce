#include "core/io/embeddings.h"

#include <fmt/format.h>

#include "core/io/npy.h"
#include "core/io/safetensors.h"
#include "core/io/torch_file.h"

namespace genscope {
namespace {

/// Half a gigabyte as float32, which still fits one blob of a trace.
constexpr int64_t kMaxValues = int64_t{1} << 27;
constexpr size_t kMaxListed = 12;

StoredTensors readTensors(const Path& path) {
    const MappedFile file(path);
    if (looksLikeNpy(file.bytes())) return {{"", readNpy(file)}};
    if (looksLikeSafetensors(file.bytes())) return readSafetensors(file);
    if (ZipArchive::looksLikeOne(file.bytes())) {
        const ZipArchive archive(file);
        return isTorchArchive(archive) ? readTorchFile(archive) : readNpz(archive);
    }
    if (file.bytes().starts_with('\x80')) {
        throw InputError(path, "a bare pickle, or a .pt file from before PyTorch 1.6; save it again with torch.save");
    }
    throw InputError(path, "not an embedding file: its content is none of .npy, .npz, .safetensors and .pt");
}

/// Why a tensor is not rows of `width` floats; empty if it is.
std::string whyUnfit(const StoredTensor& tensor, int64_t width) {
    const Shape& shape = tensor.shape;
    if (!tensor.dtype) return fmt::format("it holds {}, not a plain array of floats", tensor.typeName);
    if (!tensor.holdsFloats()) {
        return fmt::format("it holds {} values, not floats. Integers are probably token ids: give them as ids",
                           tensor.typeName);
    }
    const auto count = checkedCount(shape);
    if (shape.empty() || shape.size() > 3 || (shape.size() == 3 && shape[0] != 1)) {
        return fmt::format("its shape is {}; expected [rows, {}], or a batch of one", formatShape(shape), width);
    }
    if (shape.back() != width) {
        const bool transposed = shape.size() > 1 && shape[shape.size() - 2] == width;
        return fmt::format(
            "its shape is {}, so its rows are {} wide, but the model's are {}. {}", formatShape(shape), shape.back(),
            width, transposed ? "It looks transposed: save its transpose" : "It was probably made for another model");
    }
    if (count == 0) return fmt::format("it has no rows: its shape is {}", formatShape(shape));
    if (!count || *count > kMaxValues)
        return fmt::format("it has over {} rows, the most at this width", kMaxValues / width);
    return "";
}

std::string listOf(const StoredTensors& tensors, const std::vector<std::string>& keys) {
    std::string list;
    for (size_t index = 0; index < std::min(keys.size(), kMaxListed); ++index) {
        const StoredTensor& tensor = tensors.at(keys[index]);
        list += fmt::format("{}\"{}\" ({} {})", index > 0 ? ", " : "", keys[index], tensor.typeName,
                            formatShape(tensor.shape));
    }
    return keys.size() > kMaxListed ? fmt::format("{} and {} more", list, keys.size() - kMaxListed) : list;
}

std::string chooseKey(const EmbeddingSource& source, const StoredTensors& tensors, int64_t width) {
    std::vector<std::string> all;
    std::vector<std::string> fitting;
    for (const auto& [key, tensor] : tensors) {
        all.push_back(key);
        if (whyUnfit(tensor, width).empty()) fitting.push_back(key);
    }
    if (all.empty()) throw InputError(source.file, "it holds no tensor");
    if (source.key) {
        if (tensors.contains(*source.key)) return *source.key;
        throw InputError(source.file,
                         fmt::format("it has no tensor \"{}\"; it holds {}", *source.key, listOf(tensors, all)));
    }
    if (all.size() == 1) return all[0];
    if (fitting.size() == 1) return fitting[0];
    if (fitting.empty()) {
        throw InputError(source.file,
                         fmt::format("no tensor in it is rows of {} floats; it holds {}", width, listOf(tensors, all)));
    }
    throw AmbiguousEmbeddings(
        source.file, fmt::format("several tensors fit the model: {}. Name one as FILE:KEY", listOf(tensors, fitting)),
        fitting);
}

}  // namespace

EmbeddingSource EmbeddingSource::parse(const std::string& text) {
    if (isPresent(text)) return {text};
    for (size_t colon = text.rfind(':'); colon != std::string::npos && colon > 0; colon = text.rfind(':', colon - 1)) {
        if (isPresent(text.substr(0, colon))) return {text.substr(0, colon), text.substr(colon + 1)};
    }
    return {text};
}

Segment readEmbeddings(const EmbeddingSource& source, int64_t width) {
    const StoredTensors tensors = readTensors(source.file);
    const std::string key = chooseKey(source, tensors, width);
    const StoredTensor& tensor = tensors.at(key);
    if (const std::string problem = whyUnfit(tensor, width); !problem.empty()) {
        throw InputError(source.file, key.empty() ? problem : fmt::format("tensor \"{}\": {}", key, problem));
    }
    Segment segment{.kind = Segment::Kind::Embeddings, .source = source.file.filename().string()};
    if (tensors.size() > 1) segment.source += ":" + key;
    segment.embeddings.values = tensor.toFloats();
    segment.embeddings.shape = {std::ssize(segment.embeddings.values) / width, width};
    return segment;
}

}  // namespace genscope
