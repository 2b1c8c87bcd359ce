#pragma once

#include "app/cli/commands.h"
#include "core/session/verdict.h"

/// What the commands that judge traces share, with a model or without. Those that print give the exit status.
namespace genscope::cli {

std::shared_ptr<TraceReader> openWithSteps(const TraceArguments& arguments);
/// All the branches of the run that these files belong to, unless one is named.
RunJudge openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments);

/// `complete` adds what the checkpoint shows, if the run was held to one.
int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json,
                 const std::function<void(Verdict&)>& complete = {});
/// The same, with any weight of the run's that is not that of the checkpoint `model`.
int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json, const Path& model);
/// `check --model`, with the user's transformers in the place of the engine. It also takes llama.cpp's traces.
int checkInPython(const std::vector<std::string>& files, const TraceArguments& arguments, bool json);
bool isOfLlamaCpp(const std::string& trace);

}  // namespace genscope::cli
