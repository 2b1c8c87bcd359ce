#pragma once

#include "core/trace/request.h"

/// Format 1 in the terms of format 2. Only the reader calls these, so that no rule or view knows of versions.
namespace genscope::upgrade {

/// Gives a checked record its sequences. `before` is the step before it, if there is one.
void addSequences(StepRecord& record, const StepOutline* before, const SessionInfo& session);

/// Adds the requests that this step is the first to serve.
void addRequests(const StepRecord& record, std::map<int64_t, Request>& requests);

}  // namespace genscope::upgrade
