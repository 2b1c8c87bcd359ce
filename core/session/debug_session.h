#pragma once

#include <atomic>

#include "core/session/edit_schedule.h"
#include "core/target/target.h"

namespace genscope {

/// When a run stops of its own accord. All are off unless set.
struct Breakpoints {
    bool onFinding = false;
    bool onNonFinite = false;
    std::optional<int64_t> step;
    std::optional<int64_t> token;
    std::string text;
    std::optional<double> stateNorm;
    std::optional<double> layerNorm;    // of any layer's output, at any position
    std::optional<double> probability;  // the chosen token's is below this
    std::vector<std::string> allowed;   // the rules whose findings are no reason to stop

    bool operator==(const Breakpoints&) const = default;
};

/// What the user asks for with Step or Run.
struct Advance {
    Place from;
    std::vector<Segment> inputs;
    RunOptions options;
    Tampering tampering;  // its edits are for the first step only, unless they last
    std::string label;    // of the branch that this starts, if it starts one
    bool once = true;
    Breakpoints breakpoints;
    EditSchedule laterEdits;   // for the steps that it names, beside those of `tampering`
    bool mayRunAhead = false;  // see `Steps`
    bool resumes = false;      // the same
};

/// A target and the trace that it writes, from the first step to the last. It is used from one thread at a time.
class DebugSession {
public:
    /// It takes over all the branches of `earlier`, if that is given.
    DebugSession(std::shared_ptr<Target> target, Path trace, const RunOptions& options, const Path& earlier = {},
                 const Progress& progress = {});
    ~DebugSession();
    DebugSession(const DebugSession&) = delete;
    DebugSession& operator=(const DebugSession&) = delete;

    const Path& path() const { return trace_; }
    const std::shared_ptr<Target>& target() const { return target_; }

    /// Steps until the target is done, or a breakpoint is hit. Calls `stepped` after each step, and goes on while that
    /// returns true. Returns why the run stopped, in words.
    std::string advance(Advance request, const Progress& progress, const std::function<bool(Place)>& stepped);
    /// Runs a program up to its first step. If it ends without one, this says how.
    std::optional<std::string> waitForFirstStep(const Progress& progress);
    /// Ends the trace, which then has its verdict. That of a target that has died stays as it is.
    void close();

    /// Of the step that the last run stopped for. A distant host may have taken some more.
    Place stop() const { return stop_; }
    /// Of the latest step.
    Place place() const { return latest_.place; }
    /// Whether the target is a program that has ended. Any thread may ask.
    bool hasExited() const { return hasExited_; }
    /// How the latest step ended, with a program's exit status.
    const Stepped& latest() const { return latest_; }
    /// The one that the last run stopped for. A reference can put it at an earlier step than the latest.
    const std::optional<Finding>& finding() const { return finding_; }

private:
    std::shared_ptr<Target> target_;
    Path trace_;
    bool isOpen_ = true;
    Stepped latest_;
    Place stop_;
    std::atomic<bool> hasExited_ = false;
    std::optional<Finding> finding_;
    std::map<int64_t, std::string> recentText_;  // by row
};

}  // namespace genscope
