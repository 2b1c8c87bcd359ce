#include "core/io/safetensors.h"

#include <cstring>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/base/strings.h"
#include "core/io/foreign_format.h"

namespace genscope {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::uint64_t headerLength(std::string_view bytes) {
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), kLengthBytes);
    return length;
}

/// Counted before the header is parsed, which takes far longer.
void requireFewEntries(const Path& file, std::string_view header) {
    constexpr std::string_view kKey = "\"data_offsets\"";
    size_t count = 0;
    for (size_t at = header.find(kKey); at != std::string_view::npos; at = header.find(kKey, at + 1)) {
        requireTensorCount(file, ++count);
    }
}

StoredTensor readEntry(const MappedFile& file, std::string_view data, const std::string& name, const Json& entry) {
    const auto integer = [&](const Json& value) {
        if (value.is_number_integer()) return value.get<int64_t>();
        throw InputError(file.path(), fmt::format("the header's sizes for \"{}\" are not whole numbers", name));
    };
    StoredTensor tensor{.file = file.path(), .typeName = entry.at("dtype")};
    for (const Json& size : entry.at("shape").get_ref<const Json::array_t&>()) tensor.shape.push_back(integer(size));
    if (tensor.shape.size() > kMaxAxes)
        throw InputError(file.path(), fmt::format("\"{}\" has over {} axes", name, kMaxAxes));
    tensor.dtype = dtypeOfSafetensors(tensor.typeName);
    if (tensor.dtype) tensor.typeName = nameOf(*tensor.dtype);
    const Range span{integer(entry.at("data_offsets").at(0)), integer(entry.at("data_offsets").at(1))};
    const auto count = checkedCount(tensor.shape);
    if (!count || span.begin < 0 || span.end < span.begin ||
        (tensor.dtype && span.size() != *count * sizeOf(*tensor.dtype))) {
        throw InputError(file.path(), fmt::format("the header's offsets for \"{}\" do not fit its shape {}", name,
                                                  formatShape(tensor.shape)));
    }
    if (span.end > std::ssize(data)) {
        throw InputError(file.path(),
                         fmt::format("the file is cut short: \"{}\" ends {} past its end. Download it again", name,
                                     formatBytes(span.end - std::ssize(data))));
    }
    tensor.strides = rowMajorStrides(tensor.shape);
    tensor.bytes = [bytes = Bytes{data.substr(span.begin, span.size()), file.owner(), true}] { return bytes; };
    return tensor;
}

}  // namespace

bool looksLikeSafetensors(std::string_view bytes) {
    return bytes.size() > kLengthBytes && bytes[kLengthBytes] == '{' && headerLength(bytes) >> 32 == 0;
}

StoredTensors readSafetensors(const MappedFile& file) {
    const std::string_view bytes = file.bytes();
    if (!looksLikeSafetensors(bytes)) {
        refuseForeignFormat(file);
        throw InputError(file.path(), "not a safetensors file");
    }
    const std::uint64_t length = headerLength(bytes);
    if (length > kMaxHeaderBytes) throw InputError(file.path(), "its header is over 100 MB, the limit for safetensors");
    if (length > bytes.size() - kLengthBytes) throw InputError(file.path(), "the file is cut short within its header");

    requireFewEntries(file.path(), bytes.substr(kLengthBytes, length));
    const Json header = parseJson(bytes.substr(kLengthBytes, length), file.path());
    StoredTensors tensors;
    try {
        for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
            if (name != "__metadata__")
                tensors[name] = readEntry(file, bytes.substr(kLengthBytes + length), name, entry);
        }
    } catch (const Json::exception& error) {
        throw InputError(file.path(), "the safetensors header is malformed: " + jsonCause(error));
    }
    return tensors;
}

}  // namespace genscope
