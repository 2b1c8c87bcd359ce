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

/// Bytes with whatever keeps them alive.
struct Bytes {
    std::string_view view;
    std::shared_ptr<const void> owner;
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

    bool holdsFloats() const { return dtype && isFloat(*dtype); }

    /// The values of a float tensor, in row-major order.
    std::vector<float> toFloats() const;
};

/// By key. A file that holds one bare tensor has it under "".
using StoredTensors = std::map<std::string, StoredTensor>;

}  // namespace genscope
