#include "ui/state/live_session.h"

#include "core/base/log.h"
#include "core/trace/reader.h"
#include "ui/state/session_store.h"

namespace genscope::ui {

LiveSession::LiveSession(const std::shared_ptr<Target>& target, const RunOptions& options, const Path& earlier,
                         const Progress& progress)
    : LiveSession(sessions::newTracePath(target->info().model.name), target, options, earlier, progress) {}

LiveSession::LiveSession(const Path& path, const std::shared_ptr<Target>& target, const RunOptions& options,
                         const Path& earlier, const Progress& progress) try
    : DebugSession(target, path, options, earlier, progress), lock_(sessions::lock(path)) {
} catch (...) {
    sessions::discard(path);
}

LiveSession::~LiveSession() {
    // The trace of a target that has died is still on view.
    if (!target()->isAlive()) return;
    try {
        close();
        lock_.reset();
        if (isDisposable_ || TraceReader(path()).steps().empty()) sessions::discard(path());
    } catch (const std::exception& error) {
        log::debug(error.what());
    }
}

}  // namespace genscope::ui
