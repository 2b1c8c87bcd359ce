#pragma once

#include "core/charts/chart.h"

namespace genscope {

/// A cell that gets a label. Across the page, the token goes on a line of its own.
struct Tick {
    int64_t cell = 0;
    std::string label;
    std::string token;

    std::string onOneLine() const { return token.empty() ? label : token + "  " + label; }
};

/// How an axis is drawn.
struct Ruler {
    Range cells;  // in view
    double pixelsPerCell = 1;
    /// The pixels that a text takes along the axis, with the gap to its neighbour.
    std::function<double(const std::string&)> roomFor;
};

/// As many labels as fit without touching, in order: the axis's names first, and round numbers between them.
std::vector<Tick> ticksOf(const Axis& axis, const Ruler& ruler);

}  // namespace genscope
