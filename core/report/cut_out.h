#pragma once

#include "core/base/progress.h"
#include "core/trace/reader.h"

namespace genscope {

/// Writes a serving engine's trace with only one request and those whose work it wrongly read, so that no other user's
/// prompt is in it. That request is `asked`, or else the first finding's. Steps that no engine served are kept whole.
void writeCutOut(const TraceReader& trace, const Verdict& verdict, std::optional<int64_t> asked, const Path& target,
                 const Progress& progress = {});

}  // namespace genscope
