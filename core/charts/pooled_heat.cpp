#include "core/charts/pooled_heat.h"

#include <algorithm>
#include <cmath>

namespace genscope {
namespace {

constexpr double kLeastWidth = 4;
constexpr double kLeastHeight = 2;

Range overlapOf(Range cells, int64_t first, int64_t count) {
    return {std::max(cells.begin, first), std::min(cells.end, first + count)};
}

int64_t poolCount(Range cells, double room) {
    return std::clamp<int64_t>(static_cast<int64_t>(room), 1, cells.size());
}

/// The one of `count` pools that holds the cell's middle.
int64_t poolOf(int64_t cell, Range cells, int64_t count) {
    return ((2 * (cell - cells.begin)) + 1) * count / (2 * cells.size());
}

}  // namespace

PooledHeat::PooledHeat(const Chart& chart, Range columns, Range lines, double width, double height) {
    const FloatArray& heat = chart.heat.values;
    if (heat.values.empty()) return;
    if (chart.heat.columns.size() > 0) {
        columns_ = chart.heat.columns;
        lines_ = chart.heat.lines;
        values_ = heat;
        return;
    }
    columns = overlapOf(columns, chart.x.all.begin, heat.shape[1]);
    lines = overlapOf(lines, chart.y.all.begin, heat.shape[0]);
    if (columns.size() <= 0 || lines.size() <= 0) return;
    columns_ = columns;
    lines_ = lines;
    const int64_t across = poolCount(columns, width / kLeastWidth);
    const int64_t down = poolCount(lines, height / kLeastHeight);
    values_ = {{down, across}, std::vector<float>(down * across, NAN)};
    sources_.resize(values_.values.size());
    std::vector<int64_t> pools;
    pools.reserve(columns.size());
    for (int64_t x = columns.begin; x < columns.end; ++x) pools.push_back(poolOf(x, columns, across));
    for (int64_t y = lines.begin; y < lines.end; ++y) {
        const float* line = &heat.values[((y - chart.y.all.begin) * heat.shape[1]) + columns.begin - chart.x.all.begin];
        const int64_t first = poolOf(y, lines, down) * across;
        for (int64_t index = 0; index < columns.size(); ++index) {
            float& kept = values_.values[first + pools[index]];
            if (std::isnan(line[index]) || std::abs(line[index]) <= std::abs(kept)) continue;
            kept = line[index];
            sources_[first + pools[index]] = {columns.begin + index, y};
        }
    }
}

int64_t PooledHeat::placeOf(int64_t x, int64_t y) const {
    const int64_t across = values_.shape[1];
    return (poolOf(y, lines_, values_.shape[0]) * across) + poolOf(x, columns_, across);
}

float PooledHeat::valueAt(int64_t x, int64_t y) const {
    return columns_.contains(x) && lines_.contains(y) ? values_.values[placeOf(x, y)] : NAN;
}

std::pair<int64_t, int64_t> PooledHeat::sourceOf(int64_t x, int64_t y) const {
    return sources_.empty() || std::isnan(valueAt(x, y)) ? std::pair(x, y) : sources_[placeOf(x, y)];
}

double HeatScale::shareOf(double value) const {
    value = std::clamp(value, least, most);
    return isLogarithmic ? std::log(value / least) / std::log(most / least) : (value - least) / (most - least);
}

HeatScale scaleOf(const Heat& heat) {
    if (heat.scale) return *heat.scale;
    double least = HUGE_VAL;
    double most = 0;
    for (const float value : heat.values.values) {
        if (!std::isfinite(value) || (heat.decades > 0 && value <= 0)) continue;
        least = std::min<double>(least, value);
        most = std::max<double>(most, std::abs(value));
    }
    if (most == 0) return {};
    if (least < 0) return {-most, most};
    constexpr double kLeastRatio = 30;
    if (heat.decades == 0 || most <= kLeastRatio * least) return {0, most};
    return {std::max(least, most * std::pow(0.1, heat.decades)), most, true};
}

}  // namespace genscope
