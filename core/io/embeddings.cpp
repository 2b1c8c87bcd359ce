#include "core/io/embeddings.h"

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/io/tensor_file.h"

namespace genscope {
namespace {

constexpr size_t kMaxListed = 12;
constexpr const char* kTransposed = ".T";

bool looksTransposed(const Shape& shape, int64_t width) {
    return shape.size() > 1 && shape.back() != width && shape[shape.size() - 2] == width;
}

/// Why a tensor is not rows of `width` floats; empty if it is.
std::string whyUnfit(const std::string& key, const StoredTensor& tensor, int64_t width) {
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
    if (count == 0) return fmt::format("it has no rows: its shape is {}", formatShape(shape));
    if (shape.back() != width) {
        return fmt::format("its shape is {}, so its rows are {} wide, but the model's are {}. {}", formatShape(shape),
                           shape.back(), width,
                           looksTransposed(shape, width)
                               ? fmt::format("It looks transposed: take its transpose as FILE:{}{}", key, kTransposed)
                               : "It was probably made for another model");
    }
    if (!count || *count > kMaxEmbeddingValues)
        return fmt::format("it has over {} rows, which is the limit at this width", kMaxEmbeddingValues / width);
    return "";
}

/// The transposes that fit, of the tensors that do not.
StoredTensors transposesOf(const StoredTensors& tensors, int64_t width) {
    StoredTensors transposes;
    for (const auto& [key, tensor] : tensors) {
        if (!looksTransposed(tensor.shape, width) || tensor.strides.size() != tensor.shape.size()) continue;
        StoredTensor transpose = tensor;
        std::iter_swap(transpose.shape.rbegin(), transpose.shape.rbegin() + 1);
        std::iter_swap(transpose.strides.rbegin(), transpose.strides.rbegin() + 1);
        if (whyUnfit(key, transpose, width).empty() && !tensors.contains(key + kTransposed))
            transposes[key + kTransposed] = std::move(transpose);
    }
    return transposes;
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

std::string about(const std::string& key, const std::string& problem) {
    return key.empty() ? problem : fmt::format("tensor \"{}\": {}", key, problem);
}

std::string chooseKey(const EmbeddingSource& source, const StoredTensors& tensors, const StoredTensors& transposes,
                      int64_t width) {
    std::vector<std::string> all;
    std::vector<std::string> fitting;
    for (const auto& [key, tensor] : tensors) {
        all.push_back(key);
        if (whyUnfit(key, tensor, width).empty()) fitting.push_back(key);
    }
    if (all.empty()) throw InputError(source.file, "it holds no tensor");
    if (source.key) {
        if (tensors.contains(*source.key) || transposes.contains(*source.key)) return *source.key;
        throw InputError(source.file,
                         fmt::format("it has no tensor \"{}\"; it holds {}", *source.key, listOf(tensors, all)));
    }
    if (fitting.size() == 1) return fitting[0];
    if (!fitting.empty()) {
        throw AmbiguousEmbeddings(
            source.file,
            fmt::format("several tensors fit the model: {}. Name one as FILE:KEY", listOf(tensors, fitting)), fitting);
    }
    const std::string problem =
        all.size() == 1 ? about(all[0], whyUnfit(all[0], tensors.at(all[0]), width))
                        : fmt::format("no tensor in it is rows of {} floats; it holds {}", width, listOf(tensors, all));
    if (transposes.empty()) throw InputError(source.file, problem);
    for (const auto& entry : transposes) fitting.push_back(entry.first);
    throw AmbiguousEmbeddings(source.file,
                              all.size() == 1 ? problem
                                              : fmt::format("{}. Transposed, these fit as FILE:KEY: {}", problem,
                                                            listOf(transposes, fitting)),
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

std::vector<TensorSummary> listTensors(const Path& file, int64_t width) {
    StoredTensors tensors = readTensorFile(file, width);
    tensors.merge(transposesOf(tensors, width));
    std::vector<TensorSummary> summaries;
    for (const auto& [key, tensor] : tensors) {
        summaries.push_back(TensorSummary{key, tensor.typeName, tensor.shape, whyUnfit(key, tensor, width)});
    }
    return summaries;
}

Segment readEmbeddings(const EmbeddingSource& source, int64_t width) {
    StoredTensors tensors = readTensorFile(source.file, width);
    StoredTensors transposes = transposesOf(tensors, width);
    const std::string key = chooseKey(source, tensors, transposes, width);
    tensors.merge(transposes);
    const StoredTensor& tensor = tensors.at(key);
    if (const std::string problem = whyUnfit(key, tensor, width); !problem.empty()) {
        throw InputError(source.file, about(key, problem));
    }
    Segment segment{.kind = Segment::Kind::Embeddings, .source = source.file.filename().string()};
    if (tensors.size() > 1) segment.source += ":" + key;
    segment.embeddings.values = tensor.toFloats();
    segment.embeddings.shape = {std::ssize(segment.embeddings.values) / width, width};
    return segment;
}

}  // namespace genscope
