#pragma once

#include "core/base/progress.h"
#include "core/trace/reader.h"
#include "core/trace/writer.h"

namespace genscope {

/// Writes every branch of a trace into a writer that has model 0 and no step. Only records that were read and checked
/// get across, so nothing of a stranger's schema does. Returns the length of each branch.
std::map<int64_t, int64_t> copySteps(const Path& source, TraceWriter& writer, const Progress& progress = {});

/// Those appended just before `step`.
std::vector<Segment> segmentsBefore(const TraceReader& trace, int64_t step);

/// What the user has pinned to that step, or noted on it. `step` is as the writer has it.
void copyUsersAttachments(const TraceReader& trace, const StepOutline& step, TraceWriter& writer);

}  // namespace genscope
