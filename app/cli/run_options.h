#pragma once

#include "app/cli/commands.h"
#include "core/base/error.h"

namespace genscope::cli {

/// `base`, then the model's generation_config.json unless that is turned off, and then the flags. Throws `InputError`
/// for a value out of range, and for a setting of that file that would change the tokens and cannot be applied.
RunOptions runOptionsFor(const RunArguments& arguments, const Path& modelFolder, const RunOptions& base = {});

}  // namespace genscope::cli
