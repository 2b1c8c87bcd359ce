#include "core/io/stored_tensor.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

namespace genscope {
namespace {

bool liesWithin(const StoredTensor& tensor, int64_t valuesPresent) {
    if (tensor.strides.size() != tensor.shape.size() || !Range{0, valuesPresent}.contains(tensor.offset)) return false;
    int64_t room = valuesPresent - 1 - tensor.offset;
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
        const int64_t moves = tensor.shape[axis] - 1;
        if (moves == 0) continue;
        if (tensor.strides[axis] < 0 || tensor.strides[axis] > room / moves) return false;
        room -= tensor.strides[axis] * moves;
    }
    return true;
}

Bytes checkedBytes(const StoredTensor& tensor) {
    Bytes data = tensor.bytes();
    if (!liesWithin(tensor, std::ssize(data.view) / sizeOf(*tensor.dtype))) {
        throw InputError(tensor.file, fmt::format("the file is cut short: {} bytes are too few for {} {}",
                                                  data.view.size(), tensor.typeName, formatShape(tensor.shape)));
    }
    return data;
}

/// Calls `visit` with each value's little-endian bytes, in row-major order.
template <typename Visit>
void forEachValue(const StoredTensor& tensor, std::string_view data, Visit visit) {
    const Shape& shape = tensor.shape;
    const int64_t size = sizeOf(*tensor.dtype);
    Shape index(shape.size(), 0);
    int64_t at = tensor.offset;
    for (int64_t left = *checkedCount(shape); left > 0; --left) {
        std::array<char, 8> raw{};
        std::copy_n(&data[at * size], size, raw.begin());
        if (tensor.bigEndian) std::reverse(raw.begin(), raw.begin() + size);
        if (tensor.isNegated) raw[size - 1] ^= '\x80';
        visit(raw.data());
        for (size_t axis = shape.size(); axis-- > 0;) {
            if (++index[axis] < shape[axis]) {
                at += tensor.strides[axis];
                break;
            }
            at -= tensor.strides[axis] * (shape[axis] - 1);
            index[axis] = 0;
        }
    }
}

Bytes packedBytes(const StoredTensor& tensor) {
    Bytes data = checkedBytes(tensor);
    const int64_t size = sizeOf(*tensor.dtype);
    const int64_t length = *checkedCount(tensor.shape) * size;
    if (!tensor.bigEndian && !tensor.isNegated && tensor.strides == rowMajorStrides(tensor.shape)) {
        return {data.view.substr(tensor.offset * size, length), data.owner, data.isMapped};
    }
    if (length > std::ssize(data.view)) {
        throw InputError(tensor.file,
                         fmt::format("a tensor of shape {} repeats its values; call .contiguous() before saving it",
                                     formatShape(tensor.shape)));
    }
    const auto copy = std::make_shared<std::string>();
    copy->reserve(length);
    forEachValue(tensor, data.view, [&](const char* value) { copy->append(value, size); });
    return {*copy, copy};
}

}  // namespace

std::vector<float> StoredTensor::toFloats() const {
    const auto count = checkedCount(shape);
    if (!holdsFloats() || !count)
        throw InputError(file, fmt::format("{} {} cannot be read", typeName, formatShape(shape)));
    if (*count == 0) return {};
    const Bytes data = checkedBytes(*this);
    std::vector<float> values;
    values.reserve(*count);
    forEachValue(*this, data.view, [&](const char* value) { values.push_back(readFloat(*dtype, value)); });
    return values;
}

StoredTensor StoredTensor::packed() const {
    if (!dtype || checkedCount(shape).value_or(0) == 0) return *this;
    StoredTensor tensor{file, typeName, dtype, shape, rowMajorStrides(shape)};
    tensor.bytes = [source = *this] { return packedBytes(source); };
    return tensor;
}

StoredTensor parsedTensor(const Path& file, std::vector<float> values, bool allIntegers) {
    StoredTensor tensor{file, "float32", DType::Float32, {std::ssize(values)}, {1}};
    if (allIntegers && std::ranges::any_of(values, [](float value) { return value != 0; })) {
        tensor.typeName = "integer";
        tensor.dtype = DType::Int64;
        return tensor;
    }
    tensor.bytes = [held = std::make_shared<std::vector<float>>(std::move(values))] {
        return Bytes{{reinterpret_cast<const char*>(held->data()), held->size() * sizeof(float)}, held};
    };
    return tensor;
}

std::string keyInside(const std::string& key, std::string_view name) {
    constexpr size_t kMaxLength = 512;
    std::string inside = key.empty() ? key : key + ".";
    inside += name.substr(0, kMaxLength);
    inside.resize(std::min(inside.size(), kMaxLength));
    return inside;
}

void requireTensorCount(const Path& file, size_t count) {
    constexpr size_t kMaxTensors = 50'000;
    if (count > kMaxTensors) throw InputError(file, "it holds over 50,000 tensors, the limit for one file");
}

}  // namespace genscope
