#pragma once

#include "ui/state/debugger.h"

class QWidget;

namespace genscope::ui {

/// Shows how the script would be run, as it was the last time. Nothing unless the user agrees to run it.
/// `python` is the one that they have named, if any.
std::optional<Script> askToRunScript(const OfferedScript& offered, const std::string& python, QWidget* parent);

/// Whether the user agrees to run the code that comes with a checkpoint.
bool askToTrust(const QString& model, QWidget* parent);

/// True at once if neither is a script.
bool askToCompare(const std::array<ComparedSide, 2>& sides, QWidget* parent);

}  // namespace genscope::ui
