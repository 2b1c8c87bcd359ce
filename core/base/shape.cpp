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
    for (const int64_t index : indices) extend(runs, index);
    return runs;
}

void extend(Runs& runs, int64_t index) {
    if (runs.empty() || runs.back().end != index) runs.push_back({index, index});
    ++runs.back().end;
}

Runs intersect(std::span<const Range> a, std::span<const Range> b) {
    Runs common;
    for (size_t i = 0, j = 0; i < a.size() && j < b.size(); ++(a[i].end < b[j].end ? i : j)) {
        const Range both{std::max(a[i].begin, b[j].begin), std::min(a[i].end, b[j].end)};
        if (both.size() > 0) common.push_back(both);
    }
    return common;
}

namespace {

Runs complement(std::span<const Range> runs) {
    constexpr int64_t kFar = int64_t{1} << 60;
    Runs gaps;
    int64_t begin = -kFar;
    for (const Range run : runs) {
        if (run.size() <= 0) continue;
        if (run.begin > begin) gaps.push_back({begin, run.begin});
        begin = run.end;
    }
    if (begin < kFar) gaps.push_back({begin, kFar});
    return gaps;
}

}  // namespace

Runs subtract(std::span<const Range> a, std::span<const Range> b) {
    return intersect(a, complement(b));
}

Runs unite(std::span<const Range> a, std::span<const Range> b) {
    return complement(subtract(complement(a), b));
}

int64_t countIn(std::span<const Range> runs) {
    int64_t count = 0;
    for (const Range run : runs) count += run.size();
    return count;
}

bool holds(std::span<const Range> runs, int64_t index) {
    return std::ranges::any_of(runs, [&](Range run) { return run.contains(index); });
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
