#include "core/check/findings.h"

#include <fmt/format.h>

namespace genscope {

std::vector<Finding> checkStep(const StepRecord& record) {
    if (!record.failed) return {};
    const StepError error = record.error.value_or(StepError{"the trace gives no reason"});
    const std::string place = error.layer ? fmt::format(" in layer {}", *error.layer) : "";
    return {{"step-failed", "error", record.step, error.layer,
             fmt::format("Step {} failed{}: {}", record.step, place, error.message)}};
}

std::vector<Finding> checkTrace(const TraceReader& trace) {
    std::vector<Finding> findings;
    for (const StepOutline& outline : trace.steps()) {
        if (!outline.failed) continue;
        for (Finding& finding : checkStep(*trace.record(outline.step))) findings.push_back(std::move(finding));
    }
    return findings;
}

}  // namespace genscope
