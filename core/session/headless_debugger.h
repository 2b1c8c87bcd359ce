#pragma once

#include "core/session/debug_session.h"
#include "core/session/opening.h"
#include "core/session/verdict.h"

namespace genscope {

/// A session with a place in it, for a caller that has no window: a notebook or an agent.
class HeadlessDebugger {
public:
    /// How to go on from the place. Steps that the trace has already are passed, unless something is changed.
    struct Move {
        std::optional<int64_t> count;  // without one, it goes as far as the target does
        Breakpoints breakpoints;
        std::vector<Edit> edits;      // for the first step
        std::vector<Segment> inputs;  // the same
    };

    /// At a trace's first finding, or else at its end. Its model is loaded, on that host, only when it is needed.
    HeadlessDebugger(const HostPointer& host, const Path& trace);
    /// Before the first step, which will feed `inputs`. A program is run as far as that.
    HeadlessDebugger(std::shared_ptr<Target> target, RunOptions options, std::vector<Segment> inputs, std::string fault,
                     const Progress& progress);

    /// Of the place's branch.
    const TraceReader& trace() const { return *trace_; }
    Place place() const { return {trace_->branch(), step_}; }
    Host& host() const { return *host_; }
    /// Why the last move ended, in words.
    const std::string& news() const { return news_; }
    /// Whether it is a program's, and that has yet to end.
    bool isProgramRunning() const;
    /// Of all branches.
    Verdict verdict(const Progress& progress);
    /// Of the place's branch, as of the last `verdict`.
    const Verdict& verdictOfBranch() const { return judge_->verdictOf(*trace_); }

    /// Without a step, it goes to the last of the branch. Throws `InputError` if there is no such place.
    void goTo(std::optional<int64_t> branch, std::optional<int64_t> step);
    void move(Move move, const Progress& progress);
    /// Throws `InputError` for a recording, whose program is gone.
    const std::shared_ptr<Target>& target(const Progress& progress);

private:
    void read(const Path& path, int64_t branch);
    /// Returns whether that has finished the move.
    bool moveWithinTrace(Move& move, const Progress& progress);

    ScratchFolder scratch_;
    HostPointer host_;
    ssh::RemoteHost::Followed opened_;
    std::optional<DebugSession> live_;
    std::shared_ptr<TraceReader> trace_;
    std::optional<RunJudge> judge_;
    int64_t step_ = -1;
    RunOptions options_;
    std::vector<Segment> firstInputs_;
    std::string fault_;
    std::string news_;
};

}  // namespace genscope
