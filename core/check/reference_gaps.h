#pragma once

#include "core/trace/reader.h"

namespace genscope {

/// How far each step is from the reference passes that the trace holds.
std::vector<ReferenceGap> referenceGaps(const TraceReader& trace);

/// The `reference-mismatch` rule.
void judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict);

}  // namespace genscope
