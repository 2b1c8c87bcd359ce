#pragma once

#include "core/base/error.h"

/// Where programs are.
namespace genscope {

/// The folder of the one that is running.
Path ownFolder();

bool isProgram(const Path& file);

/// Empty if it is not there. Relative folders of the PATH are skipped.
Path findOnPath(const std::string& name);

}  // namespace genscope
