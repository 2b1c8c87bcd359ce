#pragma once

#include "core/charts/chart.h"

/// As 0xRRGGBB. They suit colour-blind eyes.
namespace genscope {

/// Nothing for an ink that is the colour of text.
std::optional<std::uint32_t> colourOf(Ink ink, bool dark);

/// For a patch in a request's ink.
std::uint32_t tintColour(std::uint8_t tint);

/// Evenly spaced: viridis for magnitudes, and blue through white to orange where the sign matters.
std::vector<std::uint32_t> heatStops(bool isSigned);

}  // namespace genscope
