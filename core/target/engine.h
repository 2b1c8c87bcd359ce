#pragma once

#include <memory>

#include "core/target/target.h"

namespace genscope {

/// genscope-engine, beside this program or else on the PATH. Throws `InputError`, with how to get it, if it is neither.
Path findEngine();

/// Starts it on a folder, a file in one, or a name in the local Hugging Face cache. Empty means the built-in model.
/// With `standIns`, simulated devices take the place of GPUs that this machine lacks.
std::shared_ptr<Target> startEngine(const std::string& model, const LoadOptions& options, bool standIns,
                                    const Progress& progress = {}, bool verifies = true);

}  // namespace genscope
