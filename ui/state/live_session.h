#pragma once

#include <QLockFile>

#include "core/session/debug_session.h"

namespace genscope::ui {

/// A session whose trace lies among the user's earlier ones. Once made, it is touched only on the worker's thread.
class LiveSession : public DebugSession {
public:
    LiveSession(const std::shared_ptr<Target>& target, const RunOptions& options, const Path& earlier = {},
                const Progress& progress = {});
    ~LiveSession();
    LiveSession(const LiveSession&) = delete;
    LiveSession& operator=(const LiveSession&) = delete;

    /// Whether its trace is not worth keeping.
    void markDisposable(bool isDisposable) { isDisposable_ = isDisposable; }

private:
    LiveSession(const Path& path, const std::shared_ptr<Target>& target, const RunOptions& options, const Path& earlier,
                const Progress& progress);

    std::unique_ptr<QLockFile> lock_;
    bool isDisposable_ = false;
};

}  // namespace genscope::ui
