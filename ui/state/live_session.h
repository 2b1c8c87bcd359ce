#pragma once

#include <atomic>

#include "core/check/checker.h"
#include "core/generate/session.h"

namespace genscope::ui {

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

/// A session of the window's, with its own trace file. Once made, it is touched only on the worker's thread.
class LiveSession {
public:
    LiveSession(std::shared_ptr<const LoadedModel> model, const RunOptions& options);
    ~LiveSession();
    LiveSession(const LiveSession&) = delete;
    LiveSession& operator=(const LiveSession&) = delete;

    const Path& path() const { return path_; }
    const std::shared_ptr<const LoadedModel>& model() const { return model_; }
    Session& session() { return *session_; }

    /// Its trace is not worth keeping, unless it advances again.
    void markDisposable() { disposable_ = true; }

    /// Calls `stepped` after each step, and goes on while it returns true. Returns why the run stopped, in words.
    std::string advance(Advance request, const Progress& progress, const std::function<bool(Place)>& stepped);

private:
    std::string breakpointHit(const Breakpoints& breakpoints, const StepRecord& step, bool foundNews);

    std::shared_ptr<const LoadedModel> model_;
    Path path_;
    std::unique_ptr<Session> session_;
    bool disposable_ = false;
    std::map<int64_t, std::string> recentText_;  // by row
};

}  // namespace genscope::ui
