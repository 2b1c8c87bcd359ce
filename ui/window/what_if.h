#pragma once

#include "ui/state/insides.h"

class QWidget;

namespace genscope::ui {

/// Asks for an edit to a step, with the selection filled in, and runs that step on a new branch.
void askWhatIf(Insides& insides, QWidget* parent, std::string_view kind = {});

}  // namespace genscope::ui
