#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {

Outcome inputMutated(const Evidence& seen) {
    for (const InputRecord& input : seen.step.inputs) {
        if (!input.wasChanged()) continue;
        return Observation{
            .message = fmt::format("Step {} changed its caller's {}, which should be as it was. The caller will use it "
                                   "again, and find other values. The step probably updates it in place, as += does. "
                                   "Work on a copy.",
                                   seen.step.step, input.path),
            .marks = {{.expected = input.path + " unchanged", .seen = "changed"}}};
    }
    return {};
}

}  // namespace genscope::rules
