#pragma once

#include <map>

#include "core/base/progress.h"
#include "core/target/host.h"
#include "core/trace/records.h"

/// Programs that a comparison runs under the recorder.
namespace genscope {

struct Command {
    std::string text;  // as the user gave it
    std::map<std::string, std::string> variables;
    Path python;                       // empty for a program of llama.cpp's, which is then the first of the words
    std::vector<std::string> options;  // Python's own
    std::vector<std::string> words;    // the script, or -m and a module, and then the arguments
    // In the place of `words`: a checkpoint, which transformers loads and is fed each of these without a cache.
    Path checkpoint;
    bool trustsCode = false;
    std::vector<std::vector<Segment>> sequences;
    Json roughness;  // if it is set, the last of them is computed with llama.cpp's rounding
    HostPointer host = thisMachine();
};

/// From `[NAME=VALUE...] PYTHON SCRIPT [ARGS...]` or a llama.cpp command, split as a shell would. Throws `InputError`.
Command parseCommand(const HostPointer& host, const std::string& text);

struct CommandOptions {
    std::optional<bool> verifies = false;
    bool compiles = true;
    std::optional<OperationSlice> focus;  // whose operations are to be recorded
    bool widens = false;                  // what it asks for in half precision is computed in float32
};

struct CommandRun {
    std::optional<int> status;  // nothing if a signal ended it
    std::string printed;        // on both of its streams; of a flood, only the end
};

/// Throws `InputError`, with the end of what it printed, if it called no model.
CommandRun runCommand(const Command& command, const Path& trace, const CommandOptions& options,
                      const Progress& progress);

}  // namespace genscope
