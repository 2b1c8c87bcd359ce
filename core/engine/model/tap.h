#pragma once

#include <functional>
#include <source_location>

#include "core/engine/device/tensor.h"

namespace genscope {

/// Which part of a larger tensor one is. A shard has some of the columns or heads, and so has a fused projection.
struct Piece {
    int axis = -1;
    int64_t first = 0;
    int64_t whole = 0;  // 0 if it is all of it
};

/// A tensor of a forward pass, for as long as the call that shows it.
struct Shown {
    std::string_view module;  // as the architecture names it
    std::string_view name;    // empty for the module's output
    Tensor tensor;
    std::string_view axes = "row position channel";
    Piece piece;
    int64_t firstSlot = 0;
    bool isCopy = false;  // the pass does not go on with it, so it cannot be changed
    std::source_location line;
};

/// Looks at each tensor of a pass. It returns whether it has changed that.
using Tap = std::function<bool(const Shown&)>;

inline constexpr std::string_view kHeadModule = "lm_head";
/// The attention heads' outputs, side by side.
inline constexpr std::string_view kHeadOutputs = "heads";

}  // namespace genscope
