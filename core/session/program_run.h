#pragma once

#include "core/session/debug_session.h"
#include "core/target/python_target.h"

namespace genscope {

struct ProgramRun {
    std::optional<int> status;  // nothing if its process died, as with a crash or `os._exit`
    int64_t steps = 0;          // that its own process took
    int64_t branch = 0;         // of the edits, if there were any
    bool hasTrace = false;      // some process of it called a model

    /// "ended with status 1", or "died".
    std::string describeEnding() const;
};

using AfterStep = std::function<void(const DebugSession&)>;

/// Runs a script to its end, and then the `edits` on a branch that goes as far. It waits for the processes that the
/// script leaves running, until it `isInterrupted`. Without `afterStep`, a host need not wait for us.
ProgramRun runProgram(std::shared_ptr<Target> program, const Path& script, const Path& trace, const EditSchedule& edits,
                      const std::function<bool()>& isInterrupted, const AfterStep& afterStep);

}  // namespace genscope
