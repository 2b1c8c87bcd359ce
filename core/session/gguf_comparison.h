#pragma once

#include "core/session/comparison.h"

namespace genscope {

/// Holds a GGUF file to its checkpoint, or to another GGUF file. Neither is run.
Compared compareGguf(const ComparisonRequest& request, const Progress& progress);

}  // namespace genscope
