#include "core/report/svg.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/charts/axis_view.h"
#include "core/charts/colours.h"
#include "core/charts/pooled_heat.h"
#include "core/charts/ticks.h"

namespace genscope {
namespace {

constexpr double kWidth = 860;
constexpr double kTop = 30;
constexpr double kBelow = 66;  // for the axis and the legend
constexpr double kTallest = 374;
constexpr double kLine = 12;     // of text
constexpr double kLetter = 6.4;  // about the width of one
constexpr std::uint32_t kText = 0x14171A;
constexpr std::uint32_t kWhite = 0xFFFFFF;

std::uint32_t colourOf(Ink ink) {
    return colourOf(ink, false).value_or(kText);
}

std::uint32_t mix(std::uint32_t from, std::uint32_t to, double share) {
    std::uint32_t mixed = 0;
    for (const int shift : {0, 8, 16})
        mixed |= static_cast<std::uint32_t>(std::lerp(from >> shift & 0xFF, to >> shift & 0xFF, share)) << shift;
    return mixed;
}

std::uint32_t textOn(std::uint32_t colour) {
    return (11 * (colour >> 16)) + (16 * (colour >> 8 & 0xFF)) + (5 * (colour & 0xFF)) > 32 * 125 ? kText : kWhite;
}

double widthOf(std::string_view text) {
    return kLetter * static_cast<double>(std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

/// From cells to pixels.
struct Scale {
    Range cells;
    double from;
    double length;

    double perCell() const { return length / static_cast<double>(std::max<int64_t>(cells.size(), 1)); }
    double centre(double cell) const { return from + ((cell - static_cast<double>(cells.begin) + 0.5) * perCell()); }
    double edge(int64_t cell) const {
        return std::round(centre(static_cast<double>(std::clamp(cell, cells.begin, cells.end)) - 0.5));
    }
    bool shows(Range range) const { return range.begin < cells.end && range.end > cells.begin; }
};

class Drawing {
public:
    explicit Drawing(const Chart& chart) : chart_(chart), scale_(scaleOf(chart.heat)) {
        const Range lines = firstView(chart.y, kTallest);
        y_ = {lines, kTop,
              chart.series.empty() ? std::clamp(22 * static_cast<double>(lines.size()), 66.0, kTallest) : 140};
        if (chart.series.empty())
            lineTicks_ = ticksOf(chart.y, {lines, y_.perCell(), [](const std::string&) { return kLine; }});
        double left = 62;
        for (const Tick& tick : lineTicks_) left = std::max(left, 30 + std::min(widthOf(tick.onOneLine()), 200.0));
        const double length = kWidth - left - 16;
        x_ = {firstView(chart.x, length), left, length};
    }

    std::string svg() {
        const std::string& heading = chart_.problem.empty() ? chart_.note : chart_.problem;
        write(8, 18, heading, "start", chart_.problem.empty() ? kText : colourOf(Ink::Wrong));
        drawPatches(false);
        drawPatches(true);  // last, so that no neighbour in the same pixel hides one
        drawHeat();
        chart_.series.empty() ? drawCells() : drawSeries();
        drawMarks();
        drawAxes();
        drawLegend();
        return fmt::format(
            R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 {0} {1}" width="{0}" height="{1}" font-family="sans-serif" font-size="11"><title>{2}</title><rect width="{0}" height="{1}" fill="#fff"/>{3}</svg>)",
            kWidth, belowTicks() + kBelow, plainMarkup(heading), body_);
    }

private:
    double bottom() const { return y_.from + y_.length; }
    double belowTicks() const { return bottom() + (chart_.x.tokensIn ? kLine : 0); }

    void write(double x, double y, std::string_view text, const char* anchor, std::uint32_t colour = kText) {
        if (text.empty()) return;
        body_ += fmt::format(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}" fill="#{:06x}">{}</text>)", x, y, anchor,
                             colour, plainMarkup(printable(text)));
    }

    void fill(double x, double y, double width, double height, std::uint32_t colour, const std::string& tip = "") {
        body_ +=
            fmt::format(R"(<rect x="{:.0f}" y="{:.0f}" width="{:.0f}" height="{:.0f}" fill="#{:06x}"{})", x, y, width,
                        height, colour, tip.empty() ? "/>" : "><title>" + plainMarkup(tip) + "</title></rect>");
    }

    /// Left, top, width and height. A patch without lines runs through them all.
    std::optional<std::array<double, 4>> pixelsOf(const Patch& patch) const {
        const Range lines = patch.y.size() == 0 ? y_.cells : patch.y;
        if (!x_.shows(patch.x) || !y_.shows(lines) || patch.x.size() == 0) return std::nullopt;
        const double left = x_.edge(patch.x.begin);
        const double top = y_.edge(lines.begin);
        const double least = leastPixelsOf(patch.ink);
        return std::array{left, top, std::max(x_.edge(patch.x.end) - left, least),
                          std::max(y_.edge(lines.end) - top, least)};
    }

    void drawPatches(bool areWrong) {
        std::array<std::array<double, 4>, kInkCount> last{};
        for (const Patch& patch : chart_.patches) {
            const auto box = pixelsOf(patch);
            // Where many lines share a pixel, one stands for them.
            auto& before = last[static_cast<size_t>(patch.ink)];
            if (!box || patch.ink == Ink::Expected || (patch.ink == Ink::Wrong) != areWrong ||
                (before[0] == (*box)[0] && before[1] == (*box)[1] && y_.perCell() < 1))
                continue;
            before = *box;
            const bool isOneCell = patch.x.size() == 1 && patch.y.size() == 1 && chart_.spotAt;
            fill(before[0], before[1], before[2], before[3],
                 mix(patch.ink == Ink::Request ? tintColour(patch.tint) : colourOf(patch.ink), kWhite,
                     patch.faded ? 0.5 : 0),
                 isOneCell ? chart_.spotAt(patch.x.begin, patch.y.begin).text : meaningOf(patch.ink).name);
        }
    }

    void drawHeat() {
        const PooledHeat pooled(chart_, x_.cells, y_.cells, x_.length, y_.length);
        const FloatArray& heat = pooled.values();
        const std::vector<std::uint32_t> stops = heatStops(scale_.isSigned());
        const auto edgeOf = [](const Scale& scale, Range cells, int64_t pool, int64_t pools) {
            return std::round(std::lerp(scale.edge(cells.begin), scale.edge(cells.end),
                                        static_cast<double>(pool) / static_cast<double>(pools)));
        };
        for (int64_t place = 0; place < std::ssize(heat.values); ++place) {
            if (std::isnan(heat.values[place])) continue;
            const auto [line, column] = std::div(place, heat.shape[1]);
            const double left = edgeOf(x_, pooled.columns(), column, heat.shape[1]);
            const double top = edgeOf(y_, pooled.lines(), line, heat.shape[0]);
            const double at =
                std::min(scale_.shareOf(heat.values[place]), 0.9999) * static_cast<double>(stops.size() - 1);
            const auto stop = static_cast<size_t>(at);
            fill(left, top, edgeOf(x_, pooled.columns(), column + 1, heat.shape[1]) - left,
                 edgeOf(y_, pooled.lines(), line + 1, heat.shape[0]) - top,
                 mix(stops[stop], stops[stop + 1], at - std::floor(at)), fmt::format("{:.4g}", heat.values[place]));
        }
    }

    void drawCells() {
        constexpr double kSmallestRuled = 5;
        constexpr double kSmallestText = 11;
        constexpr double kBetweenTexts = 4;
        for (int64_t column = x_.cells.begin; column <= x_.cells.end && x_.perCell() >= kSmallestRuled; ++column)
            fill(x_.edge(column), y_.from, 1, y_.length, kWhite);
        for (int64_t line = y_.cells.begin; line <= y_.cells.end && y_.perCell() >= kSmallestRuled; ++line)
            fill(x_.from, y_.edge(line), x_.length, 1, kWhite);
        if (!chart_.cellText || std::min(x_.perCell(), y_.perCell()) < kSmallestText ||
            !chart_.heat.values.values.empty())
            return;
        for (int64_t line = std::max(y_.cells.begin, chart_.y.all.begin);
             line < std::min(y_.cells.end, chart_.y.all.end); ++line) {
            for (int64_t column = std::max(x_.cells.begin, chart_.x.all.begin);
                 column < std::min(x_.cells.end, chart_.x.all.end); ++column) {
                const std::string text = chart_.cellText(column, line);
                if (text.empty() || widthOf(text) + kBetweenTexts > x_.perCell()) continue;
                const auto ink = chart_.inkAt(column, line);
                write(x_.centre(static_cast<double>(column)), y_.centre(static_cast<double>(line)) + 4, text, "middle",
                      ink ? textOn(colourOf(*ink)) : kText);
            }
        }
    }

    void drawSeries() {
        double most = 1e-30;
        for (const Series& series : chart_.series) {
            for (const double value : series.y) most = std::isfinite(value) ? std::max(most, value) : most;
        }
        for (const Series& series : chart_.series) {
            std::string points;
            for (size_t point = 0; point < series.x.size(); ++point) {
                if (std::isfinite(series.y[point]) && x_.cells.contains(std::llround(series.x[point])))
                    points += fmt::format("{:.1f},{:.1f} ", x_.centre(series.x[point]),
                                          bottom() - (series.y[point] / most * y_.length));
            }
            // The first point again, so that a lone one shows as a dot.
            body_ += fmt::format(
                R"(<polyline points="{} {}" fill="none" stroke="#{:06x}" stroke-width="2.5" stroke-linecap="round"/>)",
                points.substr(0, points.find(' ')), points, colourOf(series.ink));
        }
        write(x_.from - 5, y_.from + 8, fmt::format("{:.3g}", most), "end");
        write(x_.from - 5, bottom(), "0", "end");
    }

    void drawMarks() {
        for (const Patch& patch : chart_.patches) {
            if (const auto box = patch.ink == Ink::Expected ? pixelsOf(patch) : std::nullopt) outline(*box);
        }
        for (const Arrow& arrow : chart_.arrows) {
            const double x = x_.centre(arrow.toX);
            const double y = y_.centre(arrow.toY);
            body_ += fmt::format(
                R"(<path d="M{:.0f} {:.0f}L{:.0f} {:.0f}" stroke="#{:06x}"/><circle cx="{:.0f}" cy="{:.0f}" r="2.5"/>)",
                x_.centre(arrow.fromX), y_.centre(arrow.fromY), x, y, kText, x, y);
        }
        for (const Caption& caption : chart_.captions) {
            if (y_.cells.contains(caption.y))
                write(x_.from + 3, y_.centre(static_cast<double>(caption.y)) + 4, caption.text, "start");
        }
    }

    void outline(const std::array<double, 4>& box) {
        body_ += fmt::format(
            R"(<rect x="{:.0f}" y="{:.0f}" width="{:.0f}" height="{:.0f}" fill="none" stroke="#{:06x}" stroke-dasharray="4 2"/>)",
            box[0], box[1], box[2], box[3], kText);
    }

    void drawAxes() {
        const auto roomFor = [](const std::string& text) { return widthOf(text) + 2; };
        for (const Tick& tick : ticksOf(chart_.x, {x_.cells, x_.perCell(), roomFor})) {
            write(x_.centre(static_cast<double>(tick.cell)), bottom() + 14, tick.label, "middle");
            write(x_.centre(static_cast<double>(tick.cell)), bottom() + 14 + kLine, tick.token, "middle");
        }
        for (const Tick& tick : lineTicks_)
            write(x_.from - 5, y_.centre(static_cast<double>(tick.cell)) + 4, tick.onOneLine(), "end");
        write(x_.from + (x_.length / 2), belowTicks() + 31, chart_.x.label, "middle");
        body_ += "<g transform=\"rotate(-90)\">";
        write(-(y_.from + (y_.length / 2)), 14, chart_.y.label, "middle");
        body_ += "</g>";
    }

    void drawLegend() {
        double left = x_.from;
        const double top = belowTicks() + 44;
        for (const Ink ink : chart_.legend()) {
            ink == Ink::Expected ? outline({left, top, 11, 11})
                                 : fill(left, top, 11, 11, colourOf(ink), meaningOf(ink).explanation);
            write(left + 15, top + 10, meaningOf(ink).name, "start");
            left += 30 + widthOf(meaningOf(ink).name);
        }
        if (chart_.heat.values.values.empty()) return;
        for (const std::uint32_t stop : heatStops(scale_.isSigned()))
            fill(std::exchange(left, left + 11), top, 11, 11, stop);
        write(left + 4, top + 10,
              fmt::format("{}, from {:.3g} to {:.3g}", chart_.heat.label, scale_.least, scale_.most), "start");
    }

    const Chart& chart_;
    Scale x_{};
    Scale y_{};
    std::vector<Tick> lineTicks_;
    HeatScale scale_;
    std::string body_;
};

}  // namespace

std::string plainMarkup(std::string_view text) {
    std::string escaped;
    for (const char c : printableLines(text)) {
        escaped += std::string_view("&<>\"'").find(c) == std::string_view::npos
                       ? std::string(1, c)
                       : fmt::format("&#{};", static_cast<int>(c));
    }
    return escaped;
}

std::string svgOf(const Chart& chart) {
    return Drawing(chart).svg();
}

}  // namespace genscope
