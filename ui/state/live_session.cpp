#include "ui/state/live_session.h"

#include "core/base/log.h"
#include "core/trace/reader.h"
#include "ui/state/session_store.h"

namespace genscope::ui {

LiveSession::LiveSession(std::shared_ptr<Target> target, const RunOptions& options, const Path& earlier,
                         const Progress& progress)
    : target_(std::move(target)), path_(sessions::newTracePath(target_->info().model.name)), runner_(*target_, path_) {
    try {
        target_->begin(path_, options, earlier, progress);
    } catch (...) {
        sessions::discard(path_);
        throw;
    }
    lock_ = sessions::lock(path_);
}

LiveSession::~LiveSession() {
    try {
        // The trace of a target that has died is still on view.
        target_->end(path_);
        lock_.reset();
        if (disposable_ || TraceReader(path_).steps().empty()) sessions::discard(path_);
    } catch (const std::exception& error) {
        log::debug(error.what());
    }
}

std::string LiveSession::advance(Advance request, const Progress& progress, const std::function<bool(Place)>& stepped) {
    disposable_ = false;
    return runner_.advance(std::move(request), progress, stepped);
}

}  // namespace genscope::ui
