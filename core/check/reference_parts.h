#pragma once

#include "core/compare/stages.h"
#include "core/trace/reader.h"

namespace genscope {

/// The gaps in which some part adds an error that half precision hides in its layer's output.
std::map<const ReferenceGap*, Comparison> wrongParts(const TraceReader& trace, std::span<const ReferenceGap> gaps);

/// Gives a finding of NaN or infinity the operation that made it, where a reference pass has found that.
void traceNonFinite(const TraceReader& trace, Verdict& verdict);

}  // namespace genscope
