#include <fmt/format.h>

#include "core/check/exceptions.h"

namespace genscope::rules {
namespace {

Outcome judgeStepFailed(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.failed || (step.error && step.error->isStop)) return {};
    const StepError error = step.error.value_or(StepError{"the trace gives no reason"});
    const std::string place = error.layer     ? fmt::format(" in layer {}", *error.layer)
                              : step.fed == 0 ? " outside the model"
                                              : "";
    const std::string cause = step.error ? explainException(seen) : "";
    return Observation{
        .message = fmt::format("Step {} failed{}: {}{}", step.step, place, error.message,
                               cause.empty() ? "" : (error.message.ends_with('.') ? " " : ". ") + cause + "."),
        .layer = error.layer};
}

}  // namespace

Rule stepFailed() {
    return {.name = "step-failed",
            .holdsWhen = "the step did not throw",
            .view = RuleView::Placement,
            .causes = {"*"},
            .check = judgeStepFailed};
}

}  // namespace genscope::rules
