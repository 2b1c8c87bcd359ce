#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace genscope {

using std::int64_t;
using Shape = std::vector<int64_t>;

/// The half-open interval [begin, end).
struct Range {
    int64_t begin = 0;
    int64_t end = 0;

    int64_t size() const { return end - begin; }
    bool contains(int64_t index) const { return begin <= index && index < end; }
    bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
    bool operator==(const Range&) const = default;
};

/// Row-major numbers with their shape. An absent array has neither.
template <typename T>
struct Array {
    Shape shape;
    std::vector<T> values;

    bool operator==(const Array&) const = default;
};
using IntArray = Array<int64_t>;
using FloatArray = Array<float>;

/// The product of the sizes; nothing if one is negative or the product is too large to be any file's.
std::optional<int64_t> checkedCount(std::span<const int64_t> shape);

Shape rowMajorStrides(std::span<const int64_t> shape);

/// Joins consecutive indices: 3, 4, 5, 9 gives [3, 6) and [9, 10).
std::vector<Range> toRuns(std::span<const int64_t> indices);

/// Ascending runs that do not overlap: a set of indices.
using Runs = std::vector<Range>;

/// Adds an index at the end, joining it to the last run if it follows that.
void extend(Runs& runs, int64_t index);
Runs intersect(std::span<const Range> a, std::span<const Range> b);
Runs subtract(std::span<const Range> a, std::span<const Range> b);
Runs unite(std::span<const Range> a, std::span<const Range> b);
int64_t countIn(std::span<const Range> runs);
bool holds(std::span<const Range> runs, int64_t index);

/// "[1, 13, 768]"
std::string formatShape(std::span<const int64_t> shape);

/// "3–5, 9", with inclusive ends; "none" if there are no runs.
std::string formatRuns(std::span<const Range> runs);

}  // namespace genscope
