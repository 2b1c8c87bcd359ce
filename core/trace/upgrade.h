#pragma once

#include "core/trace/records.h"

/// Older traces in today's terms. Only the reader calls these, so that no rule or view knows of versions.
namespace genscope::upgrade {

/// Gives a checked record its sequences. `before` is the step before it, if there is one.
void addSequences(StepRecord& record, const StepOutline* before, const SessionInfo& session);

/// Adds the requests that this step is the first to serve.
void addRequests(const StepRecord& record, std::map<int64_t, Request>& requests);

/// Whether the recorder that wrote it had no fields for lost steps, or for a reference that was asked for.
bool isOfFirstRecorder(const SessionInfo& session);

/// Moves those of that recorder's remarks that tell of lost steps to `lost`.
void sortRemarks(Ending& ending);

}  // namespace genscope::upgrade
