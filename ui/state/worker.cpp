#include "ui/state/worker.h"

#include <QElapsedTimer>

#include "core/base/error.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

Worker::Worker() {
    inbox_.moveToThread(&thread_);
    thread_.start();
}

Worker::~Worker() {
    cancel();
    thread_.quit();
    thread_.wait();
}

void Worker::post(Completion call) {
    QMetaObject::invokeMethod(this, std::move(call), Qt::QueuedConnection);
}

Worker::Completion Worker::guarded(const Job& job) {
    constexpr int kMillisecondsBetweenReports = 40;
    QElapsedTimer sinceReport;
    sinceReport.start();
    const Progress progress = [&](double share) {
        if (cancelled_) throw Cancelled();
        if (sinceReport.elapsed() < kMillisecondsBetweenReports) return;
        sinceReport.restart();
        post([this, share] { Q_EMIT progressed(share); });
    };
    try {
        progress(0);
        return job(progress);
    } catch (const Cancelled&) {
        return [this] { Q_EMIT cancelled(); };
    } catch (const std::bad_alloc&) {
        return [this] { Q_EMIT failed(tr("There is not enough memory for that. The steps so far are kept.")); };
    } catch (const std::exception& error) {
        return [this, message = shown(error.what())] { Q_EMIT failed(message); };
    }
}

void Worker::start(const QString& what, Job job) {
    busy_ = true;
    cancelled_ = false;
    Q_EMIT started(what);
    QMetaObject::invokeMethod(&inbox_, [this, job = std::move(job)] {
        post([this, completion = guarded(job)] {
            busy_ = false;
            try {
                if (completion) completion();
            } catch (const std::exception& error) {
                Q_EMIT failed(shown(error.what()));
            }
            Q_EMIT ended();
            Q_EMIT finished();
        });
    });
}

}  // namespace genscope::ui
