#pragma once

#include "core/charts/chart.h"

namespace genscope {

/// The part of a chart's heat that is in view, in cells that are large enough to see. Each takes the value of greatest
/// magnitude among those that it covers, so that no peak is lost.
class PooledHeat {
public:
    PooledHeat() = default;
    /// For a plot of that many pixels.
    PooledHeat(const Chart& chart, Range columns, Range lines, double width, double height);

    /// The chart's cells that it covers.
    Range columns() const { return columns_; }
    Range lines() const { return lines_; }
    /// [y, x], spread evenly over those; NaN where all that it covers is.
    const FloatArray& values() const { return values_; }

    /// What is drawn at a cell; NaN if nothing is.
    float valueAt(int64_t x, int64_t y) const;
    /// The cell of the chart whose value is drawn at this one.
    std::pair<int64_t, int64_t> sourceOf(int64_t x, int64_t y) const;

private:
    int64_t placeOf(int64_t x, int64_t y) const;

    Range columns_;
    Range lines_;
    FloatArray values_;
    std::vector<std::pair<int64_t, int64_t>> sources_;
};

HeatScale scaleOf(const Heat& heat);

}  // namespace genscope
