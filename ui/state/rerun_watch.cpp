#include "ui/state/rerun_watch.h"

#include "core/base/log.h"
#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

RerunWatch::RerunWatch(Debugger& debugger) : debugger_(debugger) {
    constexpr int kMillisecondsBetweenLooks = 300;
    timer_.setInterval(kMillisecondsBetweenLooks);
    connect(&timer_, &QTimer::timeout, this, [this] { awaited_.empty() ? look() : tryNewRun(); });
    connect(&debugger.document(), &Document::aboutToPoll, this, &RerunWatch::look);
    // A file that is not there yet, or is still being copied, is tried again.
    connect(&reader_, &Worker::failed, this, [](const QString& message) { log::debug(message.toStdString()); });
}

void RerunWatch::watch(std::shared_ptr<HeldTrace> file) {
    file_ = std::move(file);
    awaited_.clear();
    file_ ? timer_.start() : timer_.stop();
}

void RerunWatch::look() {
    if (!file_ || !file_->isReplaced()) return;
    debugger_.document().stopFollowing();
    if (debugger_.isIdle()) keepEarlierRun();
}

void RerunWatch::keepEarlierRun() {
    const auto job = [this, file = file_, branch = debugger_.place().branch](const Progress&) -> Worker::Completion {
        std::shared_ptr<Copy> copy;
        std::shared_ptr<TraceReader> trace;
        try {
            copy = std::make_shared<Copy>();
            copy->trace = file->copyInto(copy->folder.path());
            trace = std::make_shared<TraceReader>(copy->trace, branch);
        } catch (const std::runtime_error& error) {
            log::info(std::string("the earlier run is not kept: ") + error.what());
        }
        return [=, this] {
            file_.reset();
            awaited_ = file->path();
            if (trace) {
                Document& document = debugger_.document();
                const auto request = document.selection().request();
                document.show(trace, debugger_.place().step, true);
                document.selection().setRequest(request);
            }
            kept_ = trace ? copy : nullptr;
            Q_EMIT vanished(shown(awaited_.filename().string()), kept_ != nullptr);
        };
    };
    debugger_.worker().start(tr("Keeping the earlier run"), job);
}

void RerunWatch::tryNewRun() {
    if (reader_.isBusy()) return;
    reader_.start({}, [this, path = awaited_](const Progress& progress) -> Worker::Completion {
        const TraceReader trace(path, 0, std::nullopt, progress);
        if (trace.steps().empty() && trace.isComplete() != true) return {};
        return [this, path] {
            if (awaited_ == path && debugger_.isIdle()) openNewRun();
        };
    });
}

void RerunWatch::openNewRun() {
    const Path path = std::exchange(awaited_, {});
    debugger_.openTrace(path, {}, debugger_.host());
    debugger_.enqueue([this, path] {
        if (kept_) compared_ = kept_;
        Q_EMIT reopened(shown(path.filename().string()), kept_ ? QFile::decodeName(kept_->trace.c_str()) : QString());
    });
}

}  // namespace genscope::ui
