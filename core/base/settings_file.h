#pragma once

#include "core/base/json.h"

namespace genscope {

/// The JSON object in a file that people edit by hand, in whichever form of Unicode their editor saved it.
Json readSettingsFile(const Path& path);

}  // namespace genscope
