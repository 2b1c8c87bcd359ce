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

}  // namespace

std::vector<float> StoredTensor::toFloats() const {
    const auto count = checkedCount(shape);
    if (!holdsFloats() || !count)
        throw InputError(file, fmt::format("{} {} cannot be read", typeName, formatShape(shape)));
    if (*count == 0) return {};
    const Bytes data = bytes();
    const int64_t size = sizeOf(*dtype);
    if (!liesWithin(*this, std::ssize(data.view) / size)) {
        throw InputError(file, fmt::format("the file is cut short: {} bytes are too few for {} {}", data.view.size(),
                                           typeName, formatShape(shape)));
    }
    std::vector<float> values(*count);
    Shape index(shape.size(), 0);
    int64_t at = offset;
    for (float& value : values) {
        std::array<char, 8> raw{};
        std::copy_n(&data.view[at * size], size, raw.begin());
        if (bigEndian) std::reverse(raw.begin(), raw.begin() + size);
        value = readFloat(*dtype, raw.data());
        for (size_t axis = shape.size(); axis-- > 0;) {
            if (++index[axis] < shape[axis]) {
                at += strides[axis];
                break;
            }
            at -= strides[axis] * (shape[axis] - 1);
            index[axis] = 0;
        }
    }
    return values;
}

}  // namespace genscope
