#pragma once

#include "ui/state/debugger.h"

class QWidget;

namespace genscope::ui {

/// Asks for an edit to the next step, with the selection filled in, and runs that step on a new branch.
void askWhatIf(Debugger& debugger, QWidget* parent);

void askForBreakpoints(Debugger& debugger, QWidget* parent);

}  // namespace genscope::ui
