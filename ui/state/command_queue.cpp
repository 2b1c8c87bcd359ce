#include "ui/state/command_queue.h"

#include "ui/state/qt_strings.h"

namespace genscope::ui {

CommandQueue::CommandQueue() {
    connect(&worker_, &Worker::failed, this, [this](const QString& message) {
        waiting_.clear();
        Q_EMIT failed(message);
    });
    connect(&worker_, &Worker::finished, this, &CommandQueue::take);
}

void CommandQueue::add(Command command) {
    waiting_.push_back(std::move(command));
    take();
}

void CommandQueue::cancel() {
    waiting_.clear();
    worker_.cancel();
}

void CommandQueue::take() {
    while (!worker_.isBusy() && !waiting_.empty()) {
        const Command command = std::move(waiting_.front());
        waiting_.pop_front();
        try {
            command();
        } catch (const std::exception& error) {
            waiting_.clear();
            Q_EMIT failed(shown(error.what()));
        }
    }
    Q_EMIT taken();
}

}  // namespace genscope::ui
