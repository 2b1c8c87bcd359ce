#pragma once

#include <QStringList>

#include "core/base/error.h"

/// Every session writes its trace to a folder of the user's, so that neither a reset nor a crash loses it.
namespace genscope::ui::sessions {

/// A name for a new one. The oldest are removed to make room.
Path newTracePath(const std::string& modelName);

/// Those that hold a step, the latest first.
std::vector<Path> earlier();

/// Removes a trace and its side files.
void discard(const Path& trace);

}  // namespace genscope::ui::sessions
