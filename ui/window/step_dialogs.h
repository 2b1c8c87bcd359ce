#pragma once

#include "ui/state/debugger.h"

class QWidget;

namespace genscope::ui {

void askForBreakpoints(Debugger& debugger, QWidget* parent);
/// On the selected step.
void askForNote(Debugger& debugger, QWidget* parent);

}  // namespace genscope::ui
