#pragma once

#include <map>
#include <set>

#include "core/trace/reader.h"

namespace genscope {

/// How far each step is from the reference passes that the trace holds, from step `first` on.
std::vector<ReferenceGap> referenceGaps(const TraceReader& trace, int64_t first = 0);

/// What a reference could say.
struct ReferenceCoverage {
    std::map<int64_t, int64_t> lastOf;  // by request, the last step that it judged
    std::set<int64_t> excused;          // steps that differ, for what may be a good reason
    std::set<int64_t> judged;           // steps
    std::set<int64_t> doubtful;         // steps with a part that it could not judge
    std::set<int64_t> wrong;            // steps that diverge from it
    bool ranOutOfTime = false;
};

/// The `reference-mismatch` rule.
ReferenceCoverage judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict);

}  // namespace genscope
