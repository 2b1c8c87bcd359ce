#include "core/io/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/base/scratch.h"

namespace genscope {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxNpyHeaderBytes = 1 << 16;

/// The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (5, 32), }
std::string_view valueAfter(std::string_view header, std::string_view key) {
    const size_t colon = header.find(':', header.find(key));
    const size_t start = colon == std::string_view::npos ? colon : header.find_first_not_of(' ', colon + 1);
    return start == std::string_view::npos ? "" : header.substr(start);
}

std::optional<Shape> parseShape(std::string_view text) {
    const size_t close = text.find(')');
    if (!text.starts_with('(') || close == std::string_view::npos) return std::nullopt;
    Shape shape;
    for (size_t at = 1; (at = text.find_first_not_of(" ,L", at)) < close;) {
        if (shape.size() == kMaxAxes) return std::nullopt;
        const auto parsed = std::from_chars(&text[at], &text[close], shape.emplace_back());
        if (parsed.ec != std::errc()) return std::nullopt;
        at = parsed.ptr - text.data();
    }
    return checkedCount(shape) ? std::optional(shape) : std::nullopt;
}

void setType(StoredTensor& tensor, std::string_view descr) {
    static const std::map<std::string_view, DType> kTypes{
        {"f8", DType::Float64}, {"f4", DType::Float32}, {"f2", DType::Float16}, {"i8", DType::Int64},
        {"i4", DType::Int32},   {"i2", DType::Int16},   {"i1", DType::Int8},    {"u8", DType::UInt64},
        {"u4", DType::UInt32},  {"u2", DType::UInt16},  {"u1", DType::UInt8},   {"b1", DType::Bool},
    };
    if (descr.size() < 3 || descr[0] == '[') {
        tensor.typeName = "structured records";
        return;
    }
    const std::string_view code = descr.substr(2, descr.find(descr[0], 2) - 2);
    tensor.bigEndian = descr[1] == '>';
    if (kTypes.contains(code)) tensor.dtype = kTypes.at(code);
    tensor.typeName = tensor.dtype  ? nameOf(*tensor.dtype)
                      : code == "O" ? "pickled Python objects"
                                    : fmt::format("NumPy type '{}'", code.substr(0, 16));
}

/// `first(count)` gives at least that many bytes from the file's start, if it has them.
StoredTensor parse(const Path& file, const std::function<Bytes(size_t)>& first) {
    const Bytes preamble = first(12);
    const std::string_view start = preamble.view;
    if (!looksLikeNpy(start) || start.size() < 12) throw InputError(file, "not a .npy file, or one cut short");
    const int version = static_cast<unsigned char>(start[kMagic.size()]);
    if (version < 1 || version > 3) throw InputError(file, fmt::format(".npy version {} is not supported", version));
    const size_t headerAt = version == 1 ? 10 : 12;
    size_t length = 0;
    std::memcpy(&length, &start[8], headerAt - 8);
    if (length > kMaxNpyHeaderBytes) throw InputError(file, "its .npy header is over 64 KiB");
    const size_t dataAt = headerAt + length;
    const Bytes head = first(dataAt);
    if (head.view.size() < dataAt) throw InputError(file, "the file is cut short within its header");

    const std::string_view header = head.view.substr(headerAt, length);
    const auto shape = parseShape(valueAfter(header, "shape"));
    const std::string_view descr = valueAfter(header, "descr");
    if (!shape || descr.empty()) throw InputError(file, "the .npy header is malformed");

    StoredTensor tensor{.file = file, .shape = *shape, .strides = rowMajorStrides(*shape)};
    setType(tensor, descr);
    if (valueAfter(header, "fortran_order").starts_with("True")) {
        tensor.strides = rowMajorStrides(Shape(shape->rbegin(), shape->rend()));
        std::ranges::reverse(tensor.strides);
    }
    const size_t dataBytes = tensor.dtype ? *checkedCount(*shape) * sizeOf(*tensor.dtype) : 0;
    tensor.bytes = [first, dataAt, dataBytes] {
        // One byte more, since a zip's checksum is checked only when a read runs into the entry's end.
        Bytes bytes = first(dataAt + dataBytes + 1);
        bytes.view.remove_prefix(std::min(dataAt, bytes.view.size()));
        return bytes;
    };
    return tensor;
}

}  // namespace

bool looksLikeNpy(std::string_view bytes) {
    return bytes.starts_with(kMagic);
}

StoredTensor readNpy(const MappedFile& file) {
    return parse(file.path(), [file](size_t) { return Bytes{file.bytes(), file.owner()}; });
}

StoredTensors readNpz(const ZipArchive& archive) {
    constexpr std::string_view kExtension = ".npy";
    StoredTensors tensors;
    for (const std::string& name : archive.names()) {
        if (!name.ends_with(kExtension)) continue;
        tensors[name.substr(0, name.size() - kExtension.size())] =
            parse(archive.path(), [archive, name](size_t count) { return archive.readStart(name, count); });
    }
    return tensors;
}

void writeNpy(const Path& path, const FloatArray& array) {
    constexpr size_t kAlignment = 64;
    constexpr size_t kPreambleBytes = 10;
    // The comma that ends the shape is how core/io/outputs.cpp knows a file that may be replaced.
    std::string header = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}{}), }}",
                                     fmt::join(array.shape, ", "), array.shape.empty() ? "" : ",");
    header.append(kAlignment - 1 - (kPreambleBytes + header.size()) % kAlignment, ' ').push_back('\n');

    const std::string preamble{'\1', '\0', static_cast<char>(header.size() & 0xFF),
                               static_cast<char>(header.size() >> 8)};
    const std::string_view values(reinterpret_cast<const char*>(array.values.data()),
                                  array.values.size() * sizeof(float));
    replaceFile(path, {kMagic, preamble, header, values});
}

}  // namespace genscope
