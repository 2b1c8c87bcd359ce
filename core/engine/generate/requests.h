#pragma once

#include "core/engine/generate/loop.h"
#include "core/trace/records.h"

namespace genscope {

/// Input for a row asks for an answer to all that the row then holds. These are the requests that `step` is the first
/// to serve, given how many segments the steps before it had.
std::vector<Request> newRequests(const Loop& loop, const StepRecord& step, int64_t earlierSegments);

}  // namespace genscope
