#pragma once

#include <QColor>
#include <QIcon>
#include <QPalette>

#include "core/charts/chart.h"

namespace genscope::ui::theme {

enum class Mode : std::uint8_t { Light, Dark };

void apply(Mode mode);
bool isDark();

/// From Okabe and Ito's set, which colour-blind eyes tell apart.
QColor colourOf(Ink ink);
/// Part of the way to the background.
QColor faded(const QColor& colour, double share = 0.55);
/// Black or white, whichever reads on it.
QColor textOn(const QColor& background);
QColor quietText();

enum class Glyph : std::uint8_t { Open, Back, Step, StepIn, Run, Pause, Reset, Export, Options, Logo };
QIcon icon(Glyph glyph);
QIcon swatch(Ink ink);

}  // namespace genscope::ui::theme
