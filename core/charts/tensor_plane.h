#pragma once

#include "core/charts/chart.h"
#include "core/trace/held_tensor.h"

/// Two axes of any tensor as a heat map, of which only what is in view need be at hand.
namespace genscope {

/// Which axes run down and across, and the index of each other one. A tensor may have too few for either.
struct TensorPlane {
    std::optional<size_t> down, across;
    Shape at;

    bool operator==(const TensorPlane&) const = default;
};

/// Its own name, or "axis 2".
std::string axisName(const StepItem& item, size_t axis);
/// The last two axes that are longer than 1, where it has them.
TensorPlane usualPlane(const StepItem& item);

/// A part of a plane, as it was read.
struct TensorTile {
    TensorWindow window;
    FloatArray values;  // [y, x]
};
TensorTile tileOf(const TensorPlane& plane, TensorWindow window, FloatArray read);

/// What a plot of so many pixels shows. The cells count from the tensor's origin.
struct PlaneView {
    Range columns, lines;
    int64_t width = 0;
    int64_t height = 0;

    bool operator==(const PlaneView&) const = default;
};
PlaneView wholeView(const StepItem& item, const TensorPlane& plane);

/// The least that serves the view, with this share of it again on each side, for panning.
TensorWindow windowFor(const StepItem& item, const TensorPlane& plane, const PlaneView& view, double margin = 0);
/// Whether it holds all of the `needed`, and as finely.
bool serves(const TensorWindow& held, const TensorWindow& needed);

/// A few large values would leave all the others pale, so they lie beyond its ends.
HeatScale scaleFor(const StepItem& item, const TensorTile& overview);

/// With `hasRoomForText`, each cell shows its value.
Chart planeChart(const Moment& moment, const StepItem& item, const TensorPlane& plane,
                 const std::shared_ptr<const TensorTile>& tile, HeatScale scale, bool hasRoomForText);

}  // namespace genscope
