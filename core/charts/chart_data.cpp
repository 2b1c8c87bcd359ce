#include "core/charts/chart_data.h"

#include <fmt/format.h>

namespace genscope {
namespace {

std::string nameOn(const Axis& axis, int64_t cell) {
    return axis.names.contains(cell) ? csvCell(axis.names.at(cell)) : std::to_string(cell);
}

std::string headingOf(const Axis& axis) {
    return axis.label.substr(0, axis.label.find(" ("));
}

std::string heatAsCsv(const Chart& chart) {
    const FloatArray& heat = chart.heat.values;
    std::string text = fmt::format("{},{},{}{}\n", csvCell(headingOf(chart.y)), csvCell(headingOf(chart.x)),
                                   csvCell(chart.heat.label), chart.cellText ? ",text" : "");
    for (int64_t place = 0; place < std::ssize(heat.values); ++place) {
        const int64_t y = chart.y.all.begin + place / heat.shape[1];
        const int64_t x = chart.x.all.begin + place % heat.shape[1];
        text += fmt::format("{},{},{}{}\n", nameOn(chart.y, y), nameOn(chart.x, x), heat.values[place],
                            chart.cellText ? "," + csvCell(chart.cellText(x, y)) : "");
    }
    return text;
}

}  // namespace

std::string csvCell(const std::string& text) {
    const bool looksLikeFormula = !text.empty() && std::string_view("=+-@\t\r").find(text[0]) != std::string_view::npos;
    if (!looksLikeFormula && text.find_first_of(",\"\n\r ") == std::string::npos) return text;
    std::string quoted = looksLikeFormula ? "\"'" : "\"";
    for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
    return quoted + '"';
}

FloatArray numbersOf(const Chart& chart) {
    if (!chart.heat.values.values.empty()) return chart.heat.values;
    if (!chart.series.empty()) {
        FloatArray points{{std::ssize(chart.series[0].x), 1 + std::ssize(chart.series)}};
        for (size_t point = 0; point < chart.series[0].x.size(); ++point) {
            points.values.push_back(static_cast<float>(chart.series[0].x[point]));
            for (const Series& series : chart.series) points.values.push_back(static_cast<float>(series.y[point]));
        }
        return points;
    }
    FloatArray patches{{std::ssize(chart.patches), 5}};
    for (const Patch& patch : chart.patches) {
        for (const int64_t value :
             {patch.x.begin, patch.x.end - 1, patch.y.begin, patch.y.end - 1, static_cast<int64_t>(patch.ink)}) {
            patches.values.push_back(static_cast<float>(value));
        }
    }
    return patches;
}

std::string csvOf(const Chart& chart) {
    if (!chart.heat.values.values.empty()) return heatAsCsv(chart);
    if (!chart.series.empty()) {
        std::string text = csvCell(headingOf(chart.x));
        for (const Series& series : chart.series) text += fmt::format(",{}", meaningOf(series.ink).name);
        const FloatArray points = numbersOf(chart);
        for (int64_t point = 0; point < points.shape[0]; ++point) {
            text += fmt::format(
                "\n{}", fmt::join(std::span(points.values).subspan(point * points.shape[1], points.shape[1]), ","));
        }
        return text + "\n";
    }
    std::string text =
        fmt::format("first {0},last {0},first {1},last {1},meaning,text\n", headingOf(chart.x), headingOf(chart.y));
    for (const Patch& patch : chart.patches) {
        text += fmt::format("{},{},{},{},{},{}\n", patch.x.begin, patch.x.end - 1, patch.y.begin, patch.y.end - 1,
                            csvCell(meaningOf(patch.ink).name),
                            csvCell(chart.spotAt ? chart.spotAt(patch.x.begin, patch.y.begin).text : ""));
    }
    return text;
}

}  // namespace genscope
