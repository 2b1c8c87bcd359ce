#pragma once

#include <QString>
#include <functional>

#include "core/trace/records.h"

namespace genscope::ui {

/// A line of a program, from the "FILE:LINE: TEXT" of a step.
struct ShownLine {
    QString file;
    int number = 0;  // from 1; 0 if there is none
    QString text;    // empty if it was not kept
    bool isEngines = false;

    bool operator==(const ShownLine&) const = default;
};

ShownLine shownLineOf(const std::string& source);
ShownLine shownLineOf(const SourcePlace& place);

/// The file as it was run, if the trace holds it, or else as `read` gives it if that line is still the same. Empty if
/// it is neither.
QString textAround(const ShownLine& line, const SessionInfo& session, const std::function<QString()>& read);

/// Empty unless it is the engine's, or one that can be edited.
QString readFromThisMachine(const ShownLine& line);

/// Whether it is a Python file of this machine. A stranger's trace could name any file.
bool canEdit(const ShownLine& line);

/// With $GENSCOPE_EDITOR, an editor on the PATH that can go to a line, or else the desktop's own.
bool openInEditor(const ShownLine& line);

}  // namespace genscope::ui
