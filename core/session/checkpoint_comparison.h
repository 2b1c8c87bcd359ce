#pragma once

#include "core/session/comparison.h"

namespace genscope {

/// Compares their files, and then runs both on the same tokens to see what each difference does.
Compared compareCheckpoints(const ComparisonRequest& request, const Progress& progress);

}  // namespace genscope
