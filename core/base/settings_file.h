#pragma once

#include "core/base/json.h"

namespace genscope {

/// The JSON object in a file that people edit by hand, whatever encoding their editor saved it in.
Json readSettingsFile(const Path& path);

}  // namespace genscope
