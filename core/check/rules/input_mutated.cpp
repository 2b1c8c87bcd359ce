#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeInputMutated(const Evidence& seen) {
    for (const InputRecord& input : seen.step.inputs) {
        if (!wasChanged(input)) continue;
        return Observation{
            .facts = fmt::format("Step {} changed its caller's {}, which should be as it was. The caller will use it "
                                 "again, and find other values. The step probably updates it in place, as += does. "
                                 "Work on a copy.",
                                 seen.step.step, input.path),
            .marks = {{.expected = input.path + " unchanged", .seen = "changed"}}};
    }
    return {};
}

}  // namespace

Rule inputMutated() {
    return {.name = "input-mutated",
            .holdsWhen = "a step leaves its caller's tensors as they were",
            .view = RuleView::Inputs,
            .check = judgeInputMutated,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
