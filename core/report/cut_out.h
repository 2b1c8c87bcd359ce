#pragma once

#include "core/base/progress.h"
#include "core/report/involved.h"
#include "core/trace/reader.h"

namespace genscope {

/// Writes the branch with only the involved requests, and their part of the verdict, so that no other user's prompt is
/// in it. If none is involved, a program's own steps keep their shapes, positions and masks.
void writeCutOut(const TraceReader& trace, const Verdict& verdict, const Involved& involved, const Path& target,
                 const Progress& progress = {});

/// The tokens that the step and these requests mention.
TokenPieces piecesOf(const TraceReader& trace, const StepRecord& step, std::span<const Request> requests);

}  // namespace genscope
