#include <cmath>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeTable(const StepRecord& step, const Frequencies& table) {
    if (table.isBlank) {
        return Observation{.facts = fmt::format(
                               "At step {}, the rotary table {} is all zeros or not finite, so positions are not told "
                               "apart. It is not in the checkpoint, and was probably never initialised after the model "
                               "was made on the meta device. Compute it again once the weights are loaded.",
                               step.step, table.name)};
    }
    if (table.configured.empty()) return {};
    // Converting a model to half precision rounds its tables too.
    constexpr float kRelative = 0.01F;
    constexpr float kAbsolute = 1e-7F;
    for (size_t pair = 0; pair < std::min(table.values.size(), table.configured.size()); ++pair) {
        const float due = table.configured[pair];
        if (std::abs(table.values[pair] - due) <= kRelative * std::abs(due) + kAbsolute) continue;
        return Observation{
            .facts = fmt::format("At step {}, the rotary frequencies in {} are not those of the configuration: "
                                 "number {} is {:.4g}, where its RoPE base and scaling give {:.4g}. They were probably "
                                 "computed before it was changed, or loaded from elsewhere. Compute them from it "
                                 "again, unless they are set on purpose.",
                                 step.step, table.name, pair, table.values[pair], due),
            .isWarning = true};
    }
    return {};
}

Outcome changedEncoding(const Evidence& seen) {
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        const History& held = *sequence.held;
        // Among threads, the step that first tells the frequencies may be written after another's.
        const Digest before = held.knows(sequence.past - 1) ? held.at(sequence.past - 1).encoding : Digest{};
        if (before == Digest{} || before == sequence.at(0).encoding) return {};
        // A cache may keep its keys unturned, or turn them anew.
        for (const MaskRecord& mask : seen.step.masks) {
            const KeyRead* read = findRead(mask, sequence.index);
            if (read != nullptr && !read->rotated.empty()) return {};
        }
        return Observation{
            .facts = fmt::format("At step {}, the rotary frequencies have changed, as dynamic scaling changes them "
                                 "with the length, but the {}{} keep the old rotation, so the query no longer matches "
                                 "them. Fix the frequencies for the whole length, or fill the cache again when they "
                                 "change.",
                                 seen.step.step, countOf(sequence.past, "cached key"), seen.of(sequence)),
            .row = sequence.row,
            .marks = {
                {.row = sequence.row, .slot = sequence.past, .expected = "the cache's frequencies", .seen = "others"}}};
    });
}

Outcome judgePositionEncoding(const Evidence& seen) {
    return graver(
        gravestOf(seen.step.frequencies, [&](const Frequencies& table) { return judgeTable(seen.step, table); }),
        changedEncoding(seen));
}

}  // namespace

Rule positionEncoding() {
    return {.name = "position-encoding",
            .holdsWhen = "the rotary frequencies are the configured ones, and do not change under cached keys",
            .view = RuleView::Cache,
            .check = judgePositionEncoding};
}

}  // namespace genscope::rules
