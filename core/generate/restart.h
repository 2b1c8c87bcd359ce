#pragma once

#include "core/check/diff.h"
#include "core/generate/session.h"

namespace genscope {

/// The step that a restart goes on from: `asked`, or else the last one that finished. -1 if none did.
int64_t restartStep(const TraceReader& trace, std::optional<int64_t> asked);

/// The options that were in force at that step.
RunOptions optionsAt(const TraceReader& trace, int64_t step);

/// The same placement, with simulated devices standing in for GPUs that this machine lacks.
LoadOptions usableHere(LoadOptions options);

/// Throws `InputError` unless the trace could have been made with this model.
void requireSameModel(const TraceReader& trace, const ModelInfo& given);
/// Throws `InputError` for a recording or a redacted trace, which do not hold their whole input.
void requireRepeatable(const TraceReader& trace);

/// Brings a new session to where `trace` stood after `lastStep`, ready to go on.
void replayInto(Session& session, const TraceReader& trace, int64_t lastStep, const Progress& progress = {});

/// Runs the whole trace again, faults and sampling included, and compares the two.
Comparison reproduce(const TraceReader& trace, const std::shared_ptr<const LoadedModel>& model);

}  // namespace genscope
