#pragma once

#include "core/session/comparison.h"

namespace genscope {

/// Holds a GGUF file to its checkpoint, or to another GGUF file. Neither is run.
Compared compareGguf(const ComparisonRequest& request, const Progress& progress);

/// For a checkpoint and then a trace of llama.cpp, the error that `GgufReference` finds. It sees what quantisation
/// would hide from a comparison of the two runs.
std::optional<Compared> faultOfLlamaRun(const ComparisonRequest& request, const Progress& progress);

}  // namespace genscope
