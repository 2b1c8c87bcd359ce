#pragma once

#include "app/cli/commands.h"
#include "core/compare/diff.h"
#include "core/session/verdict.h"

/// What the commands that judge traces share, with a model or without. Those that print give the exit status.
namespace genscope::cli {

std::shared_ptr<TraceReader> openWithSteps(const TraceArguments& arguments);
/// All the branches of the run that these files belong to, unless one is named.
RunJudge openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments);

int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json);
/// `traces` are those of the user's that were compared.
int printComparison(const TraceDiff& comparison, std::initializer_list<const TraceReader*> traces,
                    const std::string& agreement, bool json);

}  // namespace genscope::cli
