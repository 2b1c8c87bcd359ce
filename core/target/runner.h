#pragma once

#include <atomic>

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

    bool operator==(const Breakpoints&) const = default;
};

/// What the user asks for with Step or Run.
struct Advance {
    Place from;
    std::vector<Segment> inputs;
    RunOptions options;
    Tampering tampering;  // its edits are for the first step only
    std::string label;    // of the branch that this starts, if it starts one
    bool once = true;
    Breakpoints breakpoints;
};

/// Steps a target until it is done, or a breakpoint is hit.
class Runner {
public:
    Runner(Target& target, Path trace) : target_(target), trace_(std::move(trace)) {}

    /// Calls `stepped` after each step, and goes on while it returns true. Returns why the run stopped, in words.
    std::string advance(Advance request, const Progress& progress, const std::function<bool(Place)>& stepped);
    /// Of the latest step.
    Place place() const { return place_; }
    /// Whether the target is a program that has ended. Any thread may ask.
    bool hasExited() const { return hasExited_; }
    /// The one that the last run stopped for. A reference can put it at an earlier step than the latest.
    const std::optional<Finding>& finding() const { return finding_; }

private:
    Target& target_;
    Path trace_;
    Place place_;
    std::atomic<bool> hasExited_ = false;
    std::optional<Finding> finding_;
    std::map<int64_t, std::string> recentText_;  // by row
};

}  // namespace genscope
