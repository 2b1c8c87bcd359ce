#pragma once

#include "app/cli/commands.h"
#include "core/session/verdict.h"

/// What the commands that judge traces share, with a model or without. Those that print give the exit status.
namespace genscope::cli {

std::shared_ptr<TraceReader> openWithSteps(const TraceArguments& arguments);
/// All the branches of the run that these files belong to, unless one is named.
RunJudge openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments);

/// `model` is the checkpoint that the run was held to, if it was.
int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json, const Path& model = {});
/// `check --model`, with the user's transformers in the place of the engine.
int checkInPython(const std::vector<std::string>& files, const TraceArguments& arguments, bool json);

}  // namespace genscope::cli
