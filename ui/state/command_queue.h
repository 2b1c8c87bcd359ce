#pragma once

#include <deque>

#include "ui/state/worker.h"

namespace genscope::ui {

/// The commands that wait for the worker. One that fails drops those behind it.
class CommandQueue : public QObject {
    Q_OBJECT

public:
    using Command = std::function<void()>;

    CommandQueue();

    Worker& worker() { return worker_; }
    bool isIdle() const { return waiting_.empty() && !worker_.isBusy(); }

    /// Runs it on this thread once all that came before it is done.
    void add(Command command);
    /// For a command that is having its turn: this one follows it, and any job that it starts.
    void addNext(Command command) { waiting_.push_front(std::move(command)); }
    void cancel();

Q_SIGNALS:
    void taken();
    void failed(const QString& message);

private:
    void take();

    std::deque<Command> waiting_;
    Worker worker_;
};

}  // namespace genscope::ui
