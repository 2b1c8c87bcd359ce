#pragma once

#include "core/charts/chart.h"

namespace genscope {

/// A stretch of an axis. Cell `i` runs from `i` to `i + 1`.
struct Span {
    double begin = 0;
    double end = 1;

    double size() const { return end - begin; }
    /// Those that it touches.
    Range cells() const;
    bool operator==(const Span&) const = default;
};

/// The cells that an axis of so many pixels shows until the user zooms.
Range firstView(const Axis& axis, double pixels);

/// Which stretch of one axis is in view. What the user has chosen outlasts the chart.
class AxisView {
public:
    /// For the next chart. A view that held the last of the followed cells moves with it.
    void carryOver(const Axis& before, const Axis& now);
    Span span(const Axis& axis, double pixels) const;

    /// The view stays within the axis, and over at least one cell.
    void choose(const Axis& axis, Span span);
    void showAll() { mode_ = Mode::All; }
    void reset() { mode_ = Mode::First; }
    bool isChosen() const { return mode_ != Mode::First; }

private:
    enum class Mode : std::uint8_t { First, All, Part };

    Mode mode_ = Mode::First;
    Span part_;
};

/// `factor` times as long, with the place `about` where it was.
Span zoomed(Span span, double factor, double about);

}  // namespace genscope
