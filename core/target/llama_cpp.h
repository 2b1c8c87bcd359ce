#pragma once

#include "core/target/process.h"
#include "core/trace/records.h"

/// Programs that load llama.cpp's libraries, which a preloaded library records.
namespace genscope {

struct Recorded {
    std::vector<std::string> words;  // the program, and its arguments
    Path trace;
    std::optional<OperationSlice> focus;  // whose nodes are wanted
    bool isStepped = false;               // it waits on its channel before each step
};

/// One run of such a program on this machine.
class RecordedRun {
public:
    /// Throws `InputError` if there is no such program, or genscope lacks its recorder.
    explicit RecordedRun(Recorded order);

    const Launch& launch() const { return launch_; }
    /// Empty unless the program's file shows that it cannot be recorded.
    std::string obstacle() const;
    /// Once the program has ended with this status, as `waitpid` gives it. Makes each of its traces one file, and gives
    /// those that have steps.
    std::vector<Path> finish(int status) const;

private:
    Recorded order_;
    std::string run_;
    Launch launch_;
};

/// Whether that file is a program, and not a Python or a script of one.
bool isNativeProgram(const Path& path);

/// "ended with status 1" or "was ended by a signal (Aborted)"
std::string describeStatus(int status);

}  // namespace genscope
