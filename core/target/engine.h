#pragma once

#include <memory>

#include "core/target/target.h"

namespace genscope {

/// genscope-engine, beside genscope's other programs or else on the PATH. Throws `Unsupported`, with how to get it, if
/// it is neither.
Path findEngine(Host& host);

/// Starts it on a folder, a file in one, or a name in the local Hugging Face cache. Empty means the built-in model.
/// With `standIns`, simulated devices take the place of GPUs that this machine lacks.
std::shared_ptr<Target> startEngine(const HostPointer& host, const std::string& model, const LoadOptions& options,
                                    bool standIns, const Progress& progress = {}, std::optional<bool> verifies = {});

}  // namespace genscope
