#pragma once

#include "core/trace/reader.h"

namespace genscope {

/// How far each step is from the reference passes that the trace holds, from step `first` on.
std::vector<ReferenceGap> referenceGaps(const TraceReader& trace, int64_t first = 0);

/// The `reference-mismatch` rule.
void judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict);

}  // namespace genscope
