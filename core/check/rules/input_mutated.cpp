#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeInputMutated(const Evidence& seen) {
    for (const InputRecord& input : seen.step.inputs) {
        if (!wasChanged(input)) continue;
        return Observation{.facts = fmt::format("Step {} modified its caller's {} in place, so the caller will see "
                                                "different values when it uses that tensor again.",
                                                seen.step.step, input.path),
                           .fix = "Work on a copy, and avoid in-place operations such as +=.",
                           .marks = {{.expected = input.path + " unchanged", .seen = "changed"}}};
    }
    return {};
}

}  // namespace

Rule inputMutated() {
    return {.name = "input-mutated",
            .holdsWhen = "a step does not modify its caller's tensors",
            .view = RuleView::Inputs,
            .check = judgeInputMutated,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
