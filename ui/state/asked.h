#pragma once

#include <QCoreApplication>

#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

/// The answer to the latest of a panel's questions to the target. The panel asks at each refresh, and is refreshed when
/// the debugger changes. A question waits until the debugger is idle, since it may move the target to another step.
template <typename Key, typename Value>
class Asked {
public:
    using Job = std::function<Value(const Progress&)>;

    /// Null until the answer for that key has come.
    std::shared_ptr<const Value> get(Debugger& debugger, const Key& key, const QString& what, const Job& job) {
        if (answer_ && answer_->key == key) return answer_->value;
        if (!debugger.isIdle()) return nullptr;
        answer_ = std::make_shared<Answer>(Answer{key});
        debugger.worker().start(
            what, [answer = answer_, job, target = debugger.target()](const Progress& progress) -> Worker::Completion {
                try {
                    return [answer, value = std::make_shared<const Value>(job(progress))] { answer->value = value; };
                } catch (const InputError& error) {
                    // The debugger must hear of a target that has died.
                    if (target && !target->isAlive()) throw;
                    return [answer, cause = sentenceOf(error.cause())] { answer->refusal = cause; };
                }
            });
        return nullptr;
    }

    /// Whether the question has been put and has ended, with an answer or without.
    bool hasEnded(const Debugger& debugger, const Key& key) const {
        return answer_ && answer_->key == key && (answer_->value || !answer_->refusal.isEmpty() || debugger.isIdle());
    }

    QString whyNone(const Debugger& debugger, const Key& key) const {
        const auto say = [](const char* text) { return QCoreApplication::translate("Asked", text); };
        if (!hasEnded(debugger, key))
            return debugger.isRunning() ? say("Pause to see this.") : say("Reading the step…");
        return answer_->refusal.isEmpty() ? say("That was cancelled. Select the step again.") : answer_->refusal;
    }

private:
    struct Answer {
        Key key;
        std::shared_ptr<const Value> value;
        QString refusal;
    };

    std::shared_ptr<Answer> answer_;
};

/// A step of a trace, whichever branch it is seen from.
struct StepKey {
    Path trace;
    Place place;
    bool isLive = false;

    /// Needs a step.
    static StepKey of(Debugger& debugger) {
        const Moment& moment = debugger.document().moment();
        return {moment.trace->path(), {moment.record->branch, moment.step()}, debugger.isLive()};
    }
    bool operator==(const StepKey&) const = default;
};

}  // namespace genscope::ui
