#pragma once

#include <QLockFile>
#include <memory>

#include "core/target/runner.h"

namespace genscope::ui {

/// A target, and the trace that it writes for the window. Once made, it is touched only on the worker's thread.
class LiveSession {
public:
    /// It takes over all the branches of `earlier`, if that is given.
    LiveSession(std::shared_ptr<Target> target, const RunOptions& options, const Path& earlier = {},
                const Progress& progress = {});
    ~LiveSession();
    LiveSession(const LiveSession&) = delete;
    LiveSession& operator=(const LiveSession&) = delete;

    const Path& path() const { return path_; }
    const std::shared_ptr<Target>& target() const { return target_; }
    Place place() const { return runner_.place(); }
    const Runner& runner() const { return runner_; }

    /// Its trace is not worth keeping, unless it advances again.
    void markDisposable() { disposable_ = true; }

    /// See `Runner::advance`.
    std::string advance(Advance request, const Progress& progress, const std::function<bool(Place)>& stepped);

private:
    std::shared_ptr<Target> target_;
    Path path_;
    std::unique_ptr<QLockFile> lock_;
    Runner runner_;
    bool disposable_ = false;
};

}  // namespace genscope::ui
