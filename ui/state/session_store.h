#pragma once

#include <QLockFile>
#include <memory>
#include <optional>
#include <vector>

#include "core/base/error.h"

/// Every session writes its trace to a folder of the user's, so that neither a reset nor a crash loses it.
namespace genscope::ui::sessions {

/// For a process whose sessions nobody wants back, so that they push out none of the user's.
void keepIn(const Path& other);

Path newTracePath(const std::string& modelName);

/// Those that have ended, the latest first.
std::vector<Path> earlier();
/// Removes all but the latest twenty, and the trace on view. It is for after a new session has begun, which may have
/// read one of them.
void discardOldest(const Path& onView);

/// A session holds this while it lasts, so one that leaves it behind has crashed. Null if another has it.
std::unique_ptr<QLockFile> lock(const Path& trace);
/// The latest session that crashed. It is named only once.
std::optional<Path> takeCrashed();

/// Removes a trace and its side files.
void discard(const Path& trace);

}  // namespace genscope::ui::sessions
