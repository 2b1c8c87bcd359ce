#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {

Outcome stepFailed(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.failed) return {};
    const StepError error = step.error.value_or(StepError{"the trace gives no reason"});
    const std::string place = error.layer     ? fmt::format(" in layer {}", *error.layer)
                              : step.fed == 0 ? " outside the model"
                                              : "";
    return Observation{.message = fmt::format("Step {} failed{}: {}", step.step, place, error.message),
                       .layer = error.layer};
}

}  // namespace genscope::rules
