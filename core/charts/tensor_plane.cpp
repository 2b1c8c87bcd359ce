#include "core/charts/tensor_plane.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "core/charts/pooled_heat.h"
#include "core/charts/slot_contents.h"

namespace genscope {
namespace {

constexpr int64_t kPixelsOfCell = 2;
constexpr int64_t kOverviewPixels = 1024;

Range cellsOf(const StepItem& item, std::optional<size_t> axis) {
    return axis ? Range{item.origin[*axis], item.origin[*axis] + item.shape[*axis]} : Range{0, 1};
}

/// Pools are powers of two and start at their multiples, so that a cell keeps its value while the view moves.
AxisWindow windowOn(Range all, Range shown, int64_t pixels, double margin) {
    const int64_t begin = std::clamp<int64_t>(shown.begin - all.begin, 0, all.size() - 1);
    const int64_t end = std::clamp(shown.end - all.begin, begin + 1, all.size());
    const int64_t cells = all.size() <= pixels ? pixels : std::max<int64_t>(pixels / kPixelsOfCell, 1);
    const auto pool = std::min<int64_t>(std::bit_ceil<std::uint64_t>((end - begin + cells - 1) / cells), all.size());
    const auto more = static_cast<int64_t>(margin * static_cast<double>(end - begin));
    return {
        {std::max<int64_t>(begin - more, 0) / pool * pool, std::min((end + more + pool - 1) / pool * pool, all.size())},
        pool};
}

/// One side of a tile, in the chart's cells.
struct TileSide {
    std::string name;
    Range cells{0, 1};
    int64_t pool = 1;

    TileSide(const StepItem& item, std::optional<size_t> axis, const TensorWindow& window) {
        if (!axis) return;
        const AxisWindow& own = window[*axis];
        const int64_t first = item.origin[*axis] + own.range.begin;
        name = axisName(item, *axis);
        cells = {first, first + (own.size() * own.pool)};
        pool = own.pool;
    }

    int64_t indexOf(int64_t cell) const { return (cell - cells.begin) / pool; }
    Range cellsAt(int64_t index) const { return {cells.begin + (index * pool), cells.begin + ((index + 1) * pool)}; }
    bool isOfSlots() const { return name == "position" || name == "slot"; }
};

std::string describeCells(const Moment& moment, const TileSide& side, int64_t cell, Range all) {
    if (side.name.empty()) return "";
    Range cells = side.cellsAt(side.indexOf(cell));
    cells.end = std::min(cells.end, all.end);
    const std::string token = side.pool > 1 || !moment.record ? ""
                              : side.isOfSlots()              ? describeSlot(moment, moment.step(), cell)
                              : side.name == "token"          ? moment.tokenText(cell, moment.record->model)
                                                              : "";
    return fmt::format("{} {}{}{}\n", side.name, formatRuns({&cells, 1}), token.empty() ? "" : ", ", token);
}

}  // namespace

std::string axisName(const StepItem& item, size_t axis) {
    return item.axes[axis].empty() ? fmt::format("axis {}", axis) : item.axes[axis];
}

TensorPlane usualPlane(const StepItem& item) {
    const size_t rank = item.shape.size();
    TensorPlane plane{.at = Shape(rank)};
    if (rank == 0) return plane;
    plane.across = rank - 1;
    if (rank > 1) plane.down = rank - 2;
    for (size_t axis = rank - 1; axis-- > 0;) {
        if (item.shape[axis] == 1 || (item.axes[axis] == "row" && axis != rank - 2)) continue;
        plane.down = axis;
        break;
    }
    return plane;
}

TensorTile tileOf(const TensorPlane& plane, TensorWindow window, FloatArray read) {
    const int64_t lines = plane.down ? window[*plane.down].size() : 1;
    const int64_t columns = plane.across ? window[*plane.across].size() : 1;
    TensorTile tile{std::move(window), {{lines, columns}, read.values}};
    if (!plane.down || plane.down < plane.across) return tile;
    for (int64_t at = 0; at < lines * columns; ++at)
        tile.values.values[at] = read.values[(at % columns * lines) + (at / columns)];
    return tile;
}

PlaneView wholeView(const StepItem& item, const TensorPlane& plane) {
    return {cellsOf(item, plane.across), cellsOf(item, plane.down), 2 * kOverviewPixels, kOverviewPixels};
}

TensorWindow windowFor(const StepItem& item, const TensorPlane& plane, const PlaneView& view, double margin) {
    TensorWindow window;
    for (size_t axis = 0; axis < item.shape.size(); ++axis) {
        window.push_back(axis == plane.across ? windowOn(cellsOf(item, axis), view.columns, view.width, margin)
                         : axis == plane.down ? windowOn(cellsOf(item, axis), view.lines, view.height, margin)
                                              : AxisWindow{only(plane.at[axis])});
    }
    return window;
}

bool serves(const TensorWindow& held, const TensorWindow& needed) {
    return std::ranges::equal(held, needed, [](const AxisWindow& ours, const AxisWindow& theirs) {
        return ours.pool == theirs.pool && ours.range.contains(theirs.range);
    });
}

HeatScale scaleFor(const StepItem& item, const TensorTile& overview) {
    HeatScale scale = scaleOf({.values = overview.values, .decades = item.label == "attention" ? 3 : 0});
    std::vector<float> sizes;
    for (const float value : overview.values.values) {
        if (std::isfinite(value) && value != 0) sizes.push_back(std::abs(value));
    }
    if (scale.isLogarithmic || sizes.empty()) return scale;
    const auto usual = sizes.begin() + (std::ssize(sizes) - 1 - (std::ssize(sizes) / 100));
    std::ranges::nth_element(sizes, usual);
    scale.most = std::min(scale.most, 2.0 * *usual);
    scale.least = scale.isSigned() ? -scale.most : 0;
    return scale;
}

Chart planeChart(const Moment& moment, const StepItem& item, const TensorPlane& plane,
                 const std::shared_ptr<const TensorTile>& tile, HeatScale scale, bool hasRoomForText) {
    const TileSide x(item, plane.across, tile->window);
    const TileSide y(item, plane.down, tile->window);
    const Range columns = cellsOf(item, plane.across);
    const Range lines = cellsOf(item, plane.down);
    Chart chart{.heat = {.values = tile->values, .columns = x.cells, .lines = y.cells, .scale = scale}};
    chart.x = {x.name, columns, columns};
    chart.y = {y.name, lines, lines};
    if (x.pool * y.pool > 1) chart.note = fmt::format("Each cell shows the largest of {} × {} values", y.pool, x.pool);
    const bool isOfStep = moment.record && item.kind != "variable";
    for (const auto& [axis, side] : {std::pair(&chart.x, &x), {&chart.y, &y}}) {
        if (isOfStep && side->isOfSlots())
            axis->tokensIn = [moment](Range slots) { return tokensInSlots(moment, slots); };
    }
    const int64_t across = tile->values.shape[1];
    for (int64_t at = 0; at < std::ssize(tile->values.values); ++at) {
        if (!std::isnan(tile->values.values[at])) continue;
        const Patch cell{x.cellsAt(at % across), y.cellsAt(at / across), Ink::NotANumber};
        if (!chart.patches.empty() && chart.patches.back().y == cell.y && chart.patches.back().x.end == cell.x.begin) {
            chart.patches.back().x.end = cell.x.end;
        } else {
            chart.patches.push_back(cell);
        }
    }
    const auto valueAt = [=](int64_t column, int64_t line) -> std::optional<float> {
        const bool isHeld = x.cells.contains(column) && y.cells.contains(line);
        if (!isHeld || !columns.contains(column) || !lines.contains(line)) return std::nullopt;
        return tile->values.values[(y.indexOf(line) * across) + x.indexOf(column)];
    };
    const bool isWhole = item.dtype.find("float") == std::string::npos;
    if (hasRoomForText && x.pool * y.pool == 1) {
        chart.cellText = [=](int64_t column, int64_t line) {
            const auto value = valueAt(column, line);
            return !value ? "" : isWhole ? fmt::format("{:.0f}", *value) : fmt::format("{:.3g}", *value);
        };
    }
    Moment spelling = moment;
    if (!isOfStep) spelling.record = nullptr;
    chart.spotAt = [=](int64_t column, int64_t line) -> Spot {
        const auto value = valueAt(column, line);
        if (!value) return {};
        Spot spot{fmt::format("{}{}{}{}", describeCells(spelling, y, line, lines),
                              describeCells(spelling, x, column, columns), x.pool * y.pool > 1 ? "the largest is " : "",
                              *value)};
        if (isOfStep && (x.isOfSlots() || y.isOfSlots())) spot.slot = x.isOfSlots() ? column : line;
        return spot;
    };
    return chart;
}

}  // namespace genscope
