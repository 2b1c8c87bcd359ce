#pragma once

#include <optional>
#include <vector>

#include "core/base/error.h"

/// Every session writes its trace to a folder of the user's, so that neither a reset nor a crash loses it.
namespace genscope::ui::sessions {

/// A name for a new one. The oldest are removed to make room.
Path newTracePath(const std::string& modelName);

/// The latest first.
std::vector<Path> earlier();

/// A session that ends without taking its mark off has crashed.
void markInUse(const Path& trace, bool inUse);
/// The latest session that crashed. It is named only once.
std::optional<Path> takeCrashed();

/// Removes a trace and its side files.
void discard(const Path& trace);

}  // namespace genscope::ui::sessions
