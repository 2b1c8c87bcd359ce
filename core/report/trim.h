#pragma once

#include "core/trace/reader.h"

/// What is taken out of the copy of a trace that goes into a report.
namespace genscope {

/// Leaves only the steps below `end` of the branch that `trace` reads, and their tokens. Returns whether any went.
bool keepOnlyBranch(const TraceReader& trace, int64_t end, Database& copy);

/// The script with only the lines around `source`, which is a step's "FILE:LINE: TEXT". The lines before them are
/// left blank, so that they keep their numbers. Empty if that line is not the script's.
std::string excerptOf(const SessionInfo& session, const std::string& source);

}  // namespace genscope
