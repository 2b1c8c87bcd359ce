#include <cmath>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeTable(const StepRecord& step, const Frequencies& table) {
    if (table.isBlank) {
        return Observation{
            .facts = fmt::format(
                "At step {}, the rotary table {} is all zeros or not finite, so the model cannot tell positions apart.",
                step.step, table.name),
            .cause = "The checkpoint lacks it, so it was probably never initialised after loading on the meta device.",
            .fix = "Recompute it once the weights are loaded."};
    }
    if (table.configured.empty()) return {};
    // Converting a model to half precision rounds its tables too.
    constexpr float kRelative = 0.01F;
    constexpr float kAbsolute = 1e-7F;
    for (size_t pair = 0; pair < std::min(table.values.size(), table.configured.size()); ++pair) {
        const float due = table.configured[pair];
        if (std::abs(table.values[pair] - due) <= kRelative * std::abs(due) + kAbsolute) continue;
        return Observation{
            .facts = fmt::format("At step {}, the rotary frequencies in {} do not match the configuration. Frequency "
                                 "{} is {:.4g}, but the configured RoPE base and scaling give {:.4g}.",
                                 step.step, table.name, pair, table.values[pair], due),
            .fix = "Recompute them from the current configuration, unless you set them on purpose.",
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
            .facts = fmt::format("At step {}, the rotary frequencies changed, but the {}{} still have the old "
                                 "rotation, so the query no longer matches them.",
                                 seen.step.step, countOf(sequence.past, "cached key"), seen.of(sequence)),
            .fix = "Keep dynamic RoPE scaling fixed for the whole length, or refill the KV cache when it changes.",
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
            .holdsWhen = "the RoPE frequencies match the config, and do not change while keys are cached",
            .view = RuleView::Cache,
            .check = judgePositionEncoding};
}

}  // namespace genscope::rules
