#pragma once

#include "core/trace/reader.h"

/// What it takes to go on from a trace.
namespace genscope {

/// The step that a restart goes on from: `asked`, or else the last one that finished. -1 if none did.
int64_t restartStep(const TraceReader& trace, std::optional<int64_t> asked);

/// The options that were in force at that step.
RunOptions optionsAt(const TraceReader& trace, int64_t step);

/// Throws `InputError` unless the model has the family and the sizes of the trace's.
void requireSameShape(const TraceReader& trace, const ModelInfo& given);
/// False for a trace that has no digest of its weights.
bool hasOtherWeights(const TraceReader& trace, const ModelInfo& given);
/// Throws `InputError` unless the trace could have been made with this model: the same shape, and no other weights.
void requireSameModel(const TraceReader& trace, const ModelInfo& given);
/// Throws `InputError` for a recording or a redacted trace, which do not hold their whole input.
void requireRepeatable(const TraceReader& trace);

}  // namespace genscope
