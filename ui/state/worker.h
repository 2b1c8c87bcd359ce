#pragma once

#include <QObject>
#include <QThread>
#include <atomic>
#include <functional>

#include "core/base/progress.h"

namespace genscope::ui {

/// A thread that runs one job at a time, so that the window need not wait for it.
class Worker : public QObject {
    Q_OBJECT

public:
    /// Runs on the worker's thread. What it returns, if anything, is then called on the window's.
    using Completion = std::function<void()>;
    using Job = std::function<Completion(const Progress&)>;

    Worker();
    ~Worker() override;

    /// The worker must be idle. `what` is shown beside the progress bar.
    void start(const QString& what, Job job);
    /// The job's next report of progress throws `Cancelled`.
    void cancel() { cancelled_ = true; }
    bool isBusy() const { return busy_; }

    /// For a job: calls this on the window's thread.
    void post(Completion call);

Q_SIGNALS:
    void started(const QString& what);
    void progressed(double share);
    void failed(const QString& message);
    void cancelled();
    /// What the job returned has been called. `finished` follows.
    void ended();
    void finished();

private:
    Completion guarded(const Job& job);

    QThread thread_;
    QObject inbox_;
    std::atomic<bool> cancelled_ = false;
    bool busy_ = false;
};

}  // namespace genscope::ui
