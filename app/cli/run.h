#pragma once

#include <string_view>

#include "app/cli/commands.h"
#include "core/session/edit_schedule.h"
#include "core/target/python_target.h"
#include "core/trace/reader.h"

/// What `run` does before its first step, whether the engine or a Python then takes it.
namespace genscope::cli {

struct Restart {
    TraceReader trace;
    int64_t step;
};

/// That of --from, which is a file of this machine. Null if there is none.
std::unique_ptr<Restart> openRestart(const RunArguments& arguments);

/// Whether MODEL is a script.
bool namesScript(const RunArguments& arguments);
/// Throws `InputError` for a flag that only a model takes.
Script scriptOf(const RunArguments& arguments);

/// The model in a child, with the options of its run. It is Python's if --python is given, or if the engine lacks it.
struct StartedModel {
    std::shared_ptr<Target> target;
    RunOptions options;
};
StartedModel startModelOf(const RunArguments& arguments, const Restart* restart);

/// So that a long run does not end in an output that cannot be written, or that replaces a file of the user's.
void requireWritableOutputs(const RunArguments& arguments);
/// A trace's writer replaces nothing but a trace, so with --force any other file goes just before that starts.
void makeWayForTrace(const RunArguments& arguments);

/// Throws `InputError`, with this cause, if one of the flags was given.
void refuseFlags(const RunArguments& arguments, std::initializer_list<std::string_view> flags,
                 const std::string& cause);

/// The first Ctrl-C ends the run after its step, with the trace whole. A second one kills it.
void stopOnInterrupt();
bool isInterrupted();

}  // namespace genscope::cli
