#pragma once

#include <set>

#include "core/trace/records.h"

namespace genscope {

/// An inference server's step with only these requests. With one of them it reads as a plain step on that one's cache,
/// and with none as a step that fed nothing.
StepRecord cutStep(const StepRecord& step, const std::set<int64_t>& requests);

}  // namespace genscope
