#pragma once

#include "core/compare/diff.h"
#include "core/engine/generate/session.h"
#include "core/target/resume.h"

namespace genscope {

/// The same placement, with simulated devices standing in for GPUs that this machine lacks.
LoadOptions usableHere(LoadOptions options);

/// Brings a new session to where `trace` stood after `lastStep`, ready to go on.
void replayInto(Session& session, const TraceReader& trace, int64_t lastStep, const Progress& progress = {});

/// Runs the whole trace again, faults and sampling included, and compares the two.
TraceDiff reproduce(const TraceReader& trace, const std::shared_ptr<const LoadedModel>& model);

}  // namespace genscope
