#pragma once

#include "core/generate/session.h"
#include "core/trace/reader.h"

namespace genscope {

/// The step that a restart goes on from: `asked`, or else the last one that finished. -1 if none did.
int64_t restartStep(const TraceReader& trace, std::optional<int64_t> asked);

/// The options that were in force at that step.
RunOptions optionsAt(const TraceReader& trace, int64_t step);

/// Brings a new session to where `trace` stood after `lastStep`, ready to go on.
void replayInto(Session& session, const TraceReader& trace, int64_t lastStep, const Progress& progress = {});

}  // namespace genscope
