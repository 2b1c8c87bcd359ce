#include "core/io/safetensors.h"

#include <cstring>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/base/strings.h"

namespace genscope {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::uint64_t headerLength(std::string_view bytes) {
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), kLengthBytes);
    return length;
}

StoredTensor readEntry(const MappedFile& file, std::string_view data, const std::string& name, const Json& entry) {
    StoredTensor tensor{.file = file.path(), .typeName = entry.at("dtype"), .shape = entry.at("shape")};
    tensor.dtype = dtypeOfSafetensors(tensor.typeName);
    if (tensor.dtype) tensor.typeName = nameOf(*tensor.dtype);
    const Range span{entry.at("data_offsets").at(0), entry.at("data_offsets").at(1)};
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
    tensor.bytes = [bytes = Bytes{data.substr(span.begin, span.size()), file.owner()}] { return bytes; };
    return tensor;
}

}  // namespace

bool looksLikeSafetensors(std::string_view bytes) {
    return bytes.size() > kLengthBytes && bytes[kLengthBytes] == '{' && headerLength(bytes) <= kMaxHeaderBytes;
}

StoredTensors readSafetensors(const MappedFile& file) {
    const std::string_view bytes = file.bytes();
    if (!looksLikeSafetensors(bytes)) throw InputError(file.path(), "not a safetensors file");
    const std::uint64_t length = headerLength(bytes);
    if (length > bytes.size() - kLengthBytes) throw InputError(file.path(), "the file is cut short within its header");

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
