#pragma once

#include "core/target/child.h"
#include "core/target/target.h"

/// The targets that a Python runs. Their traces are recordings.
namespace genscope {

/// Has the transformers of that Python load a checkpoint, which genscope's own small loop then steps. An empty
/// `python` is found. Throws `Untrusted` if that takes the checkpoint's own code, unless `trustsCode`.
std::shared_ptr<Target> startPythonModel(const HostPointer& host, const std::string& python, const Path& folder,
                                         const LoadOptions& options, bool trustsCode, const Progress& progress = {},
                                         std::optional<bool> verifies = {});

struct Script {
    Path file;
    std::string python;  // empty if it is to be found
    std::vector<std::string> arguments;
    Path folder;                   // that it runs in; empty for this process's
    std::optional<bool> verifies;  // if it is not said, it does within a budget of time
    bool compiles = true;
    bool keepsTensors = true;  // for the window, which can then step into its calls
    HostPointer host = thisMachine();

    bool operator==(const Script&) const = default;
};

/// The script starts at `begin`, which can be called once. Its steps are branch 0: it stops before the first and after
/// each, and `take` waits until it has. All other steps are taken by genscope's own loop, on the script's model.
/// Without a `console` it has this process's streams.
std::shared_ptr<Target> startProgram(const Script& script, const std::shared_ptr<Console>& console = {},
                                     bool printsToError = false);
/// What `startProgram` does for a `file` that is a program of llama.cpp's. It has no branches.
std::shared_ptr<Target> startLlamaCpp(const Script& script, const std::shared_ptr<Console>& console,
                                      bool printsToError);

}  // namespace genscope
