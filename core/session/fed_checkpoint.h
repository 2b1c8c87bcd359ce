#pragma once

#include "core/session/command.h"
#include "core/trace/reader.h"

/// A checkpoint beside a trace: the user's transformers loads it, and is fed the trace's sequences without a cache.
namespace genscope {

/// At most so many of the trace's sequences, the longest first. An empty `python` is found.
Command feedingCommand(const HostPointer& host, const Path& folder, const TraceReader& trace, const std::string& python,
                       bool trustsCode, size_t mostSequences);

/// Measures every step against such passes, for a model that the engine lacks.
std::vector<ReferenceGap> measureInPython(const HostPointer& host, const TraceReader& trace, const Path& folder,
                                          const std::string& python, bool trustsCode, const Progress& progress = {});

/// Gives a mismatch the weight that explains it, where the trace's fingerprint of one is not the checkpoint's.
void blameLoadedWeights(const TraceReader& trace, const Path& folder, Verdict& verdict);

}  // namespace genscope
