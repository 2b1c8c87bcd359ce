#pragma once

#include "core/base/progress.h"
#include "core/trace/reader.h"

namespace genscope {

/// Writes the branch that `trace` reads as a new file: shapes, positions, masks, devices and the findings, and nothing
/// from which someone with the model could work out what was fed. Only listed fields get across, so a field that is
/// added to the format stays out until it is listed.
void writeRedacted(const TraceReader& trace, const Verdict& verdict, const Path& target, const Progress& progress = {});

}  // namespace genscope
