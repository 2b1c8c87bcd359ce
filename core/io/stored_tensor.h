#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/dtype.h"
#include "core/base/error.h"
#include "core/base/shape.h"

namespace genscope {

inline constexpr size_t kMaxAxes = 16;
/// Half a gigabyte as float32, which still fits one blob of a trace.
inline constexpr int64_t kMaxEmbeddingValues = int64_t{1} << 27;

/// Bytes with whatever keeps them alive.
struct Bytes {
    std::string_view view;
    std::shared_ptr<const void> owner;
    bool isMapped = false;  // from a file, so the memory can be given back and read again
};

/// A tensor as a file describes it. Its bytes are not touched until they are asked for.
struct StoredTensor {
    Path file;
    std::string typeName;
    std::optional<DType> dtype;  // nothing for a type that is not read
    Shape shape;
    Shape strides;  // in values, like the offset
    int64_t offset = 0;
    bool bigEndian = false;
    std::function<Bytes()> bytes;
    bool isNegated = false;  // its floats are stored with the other sign

    bool holdsFloats() const { return dtype && isFloat(*dtype); }

    /// The values of a float tensor, in row-major order.
    std::vector<float> toFloats() const;

    /// The same tensor with just its own bytes, row-major and little-endian. They are copied only if they must be.
    StoredTensor packed() const;
};

/// By key. A file that holds one bare tensor has it under "".
using StoredTensors = std::map<std::string, StoredTensor>;

/// Numbers that were parsed from text, as a vector. Unless they are all zero, whole numbers keep an integer type.
StoredTensor parsedTensor(const Path& file, std::vector<float> values, bool allIntegers);

/// The dotted key of what a container holds under `name`. Very long ones are cut.
std::string keyInside(const std::string& key, std::string_view name);

/// Refuses a file with too many tensors.
void requireTensorCount(const Path& file, size_t count);

}  // namespace genscope
