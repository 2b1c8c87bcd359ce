#pragma once

#include "core/session/debug_session.h"
#include "core/trace/reader.h"

/// When a step starts a branch, what that is called, and what it feeds.
namespace genscope {

/// Completes a request to step from `request.from` of this trace. It starts a branch if a later step exists, if it has
/// edits, or if it `leavesProgram`, whose own steps cannot be changed. It takes on the edits that last.
Advance withBranch(Advance request, const TraceReader& trace, bool leavesProgram);

/// A request to take this step again, on a branch where a row chooses another token.
Advance choosingInstead(const TraceReader& trace, const StepRecord& step, int64_t row, int64_t token,
                        const std::string& tokenText, const RunOptions& options);

}  // namespace genscope
