#pragma once

#include <ranges>
#include <span>

#include "core/trace/records.h"

namespace genscope {

inline StepOutline emptyOutline(int64_t branch, int64_t step) {
    return {.branch = branch, .step = step, .rows = 1, .origins = {""}, .chosen = {kNoToken}};
}

/// A trace's outlines, indexed by step number. Those below `first` are not in the trace: iterating skips them, and
/// each of them reads as a step that fed nothing.
class Outlines {
public:
    explicit Outlines(int64_t first = 0) : first_(first) {}

    int64_t first() const { return first_; }
    /// One more than the last step's number.
    size_t size() const { return first_ + held_.size(); }
    Range numbers() const { return {first_, first_ + std::ssize(held_)}; }
    bool empty() const { return held_.empty(); }

    const StepOutline& operator[](int64_t step) const { return step < first_ ? absent_ : held_[step - first_]; }
    const StepOutline& at(int64_t step) const { return held_.at(step - first_); }
    const StepOutline& back() const { return held_.back(); }
    std::span<const StepOutline> upTo(int64_t end) const {
        return std::span(held_).first(std::max<int64_t>(end - first_, 0));
    }
    std::span<const StepOutline> all() const { return held_; }
    auto begin() const { return held_.begin(); }
    auto end() const { return held_.end(); }

    void reserve(size_t count) { held_.reserve(count); }
    void add(StepOutline outline) { held_.push_back(std::move(outline)); }

private:
    int64_t first_;
    std::vector<StepOutline> held_;
    StepOutline absent_ = emptyOutline(0, 0);
};

}  // namespace genscope

/// Its size is not the distance from its begin to its end.
template <>
inline constexpr bool std::ranges::disable_sized_range<genscope::Outlines> = true;
