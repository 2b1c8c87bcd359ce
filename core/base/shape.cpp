#include "core/base/shape.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace genscope {

std::optional<int64_t> checkedCount(std::span<const int64_t> shape) {
    constexpr int64_t kMaxCount = int64_t{1} << 48;
    int64_t count = 1;
    bool empty = false;
    for (const int64_t size : shape) {
        // Sizes beside a zero are bounded too, so that strides cannot overflow.
        if (size < 0 || size > kMaxCount / count) return std::nullopt;
        empty = empty || size == 0;
        count *= std::max<int64_t>(size, 1);
    }
    return empty ? 0 : count;
}

Shape rowMajorStrides(std::span<const int64_t> shape) {
    Shape strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    return strides;
}

std::vector<Range> toRuns(std::span<const int64_t> indices) {
    std::vector<Range> runs;
    for (const int64_t index : indices) {
        if (runs.empty() || runs.back().end != index) runs.push_back({index, index});
        ++runs.back().end;
    }
    return runs;
}

std::string formatShape(std::span<const int64_t> shape) {
    return fmt::format("[{}]", fmt::join(shape, ", "));
}

std::string formatRuns(std::span<const Range> runs) {
    constexpr size_t kMaxShown = 8;
    std::string text;
    for (const Range run : runs.first(std::min(runs.size(), kMaxShown))) {
        if (!text.empty()) text += ", ";
        text += run.size() == 1 ? std::to_string(run.begin) : fmt::format("{}–{}", run.begin, run.end - 1);
    }
    if (runs.size() > kMaxShown) text += ", …";
    return runs.empty() ? "none" : text;
}

}  // namespace genscope
