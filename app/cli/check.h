#pragma once

#include "app/cli/commands.h"
#include "core/check/diff.h"
#include "core/check/ranks.h"

/// What the commands that judge traces share, with a model or without. Those that print give the exit status.
namespace genscope::cli {

TraceReader openWithSteps(const TraceArguments& arguments);
Ranks openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments);
const TraceReader& longestOf(const Ranks& ranks);

int printVerdict(const Verdict& verdict, const Ranks& ranks, const TraceArguments& arguments, bool json);
/// `traces` are those of the user's that were compared.
int printComparison(const Comparison& comparison, std::initializer_list<const TraceReader*> traces,
                    const std::string& agreement, bool json);

}  // namespace genscope::cli
