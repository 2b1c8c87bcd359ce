#pragma once

#include "app/cli/commands.h"
#include "core/base/error.h"

namespace genscope::cli {

/// `base`, then the model's generation_config.json if that was asked for, and then the flags. It warns of the file's
/// settings that are not in use, and throws `InputError` for a value out of range.
RunOptions runOptionsFor(const RunArguments& arguments, const Path& modelFolder, const RunOptions& base = {});

}  // namespace genscope::cli
