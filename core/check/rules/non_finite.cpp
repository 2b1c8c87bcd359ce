#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// Padding may well be NaN, since it attends to nothing. That matters only once it spreads.
std::optional<int64_t> firstBadPlace(const LayerRecord& layer, const StepRecord& step) {
    for (int64_t place = 0; layer.nonFinite > 0 && place < std::ssize(layer.norm.values); ++place) {
        const bool isPadding = step.originAt(place / step.fed, place % step.fed) == Origin::Padding;
        if (!isPadding && !std::isfinite(layer.norm.values[place])) return place;
    }
    return std::nullopt;
}

Cause likelyCause(const Evidence& seen) {
    for (const FedEmbedding& fed : seen.step.embeddings) {
        if (std::isfinite(fed.norm)) continue;
        const std::string row = std::to_string(fed.segmentRow.value_or(fed.index)) + seen.ofRow(fed.row);
        return {"It came in with embedding row " + row + ".", "Check the code that produced that row."};
    }
    const StepRecord& step = seen.step;
    const auto first = std::ranges::find_if(step.layers, [](const LayerRecord& layer) { return layer.nonFinite > 0; });
    const MaskRecord* mask = first != step.layers.end() && first->mask ? &step.masks[*first->mask] : nullptr;
    for (int64_t place = 0;
         mask != nullptr && mask->kind != kRecurrent && fits(*mask, step) && place < std::ssize(first->norm.values);
         ++place) {
        if (std::isfinite(first->norm.values[place]) || !slotsSeen(*mask, place / step.fed, place % step.fed).empty())
            continue;
        return {fmt::format("In layer {}, the query at slot {}{} is fully masked and sees no key, so its softmax is "
                            "NaN, which then spreads through its values.",
                            first->layer, step.past + place % step.fed, seen.ofRow(place / step.fed)),
                "Let every query attend to itself, or mask with a finite number."};
    }
    return {.fix = seen.model.dtype == "float16" ? "Try bfloat16 or float32, because float16 overflows at 65504." : ""};
}

Outcome judgeNonFinite(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const auto observe = [&](const std::string& where, std::optional<int64_t> layer, int64_t row, int64_t index) {
        const SequenceRecord& sequence = step.sequenceAt(row, index);
        const int64_t slot = sequence.past + index - sequence.begin;
        const std::string facts = fmt::format("At step {}, a NaN or an infinity first appears in {}, at slot {}{}.",
                                              step.step, where, slot, seen.of(sequence));
        const Mark mark{.row = row, .slot = slot, .expected = "finite values", .seen = "NaN or infinity"};
        return withCause(likelyCause(seen),
                         {.facts = facts, .layer = layer, .row = row, .marks = {mark}, .request = sequence.request});
    };
    for (const LayerRecord& layer : step.layers) {
        const auto place = firstBadPlace(layer, step);
        if (!place) continue;
        return observe(fmt::format("the output of layer {}", layer.layer), layer.layer, *place / step.fed,
                       *place % step.fed);
    }
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        const RowRecord* outcome = step.outcomeOf(sequence);
        if (outcome == nullptr || outcome->top.logits.empty() || std::isfinite(outcome->top.logits[0])) return {};
        const int64_t index = outcome->choiceIndex.value_or(step.fed - 1);
        if (step.originAt(sequence.row, index) == Origin::Padding) return {};
        return observe("the logits", std::nullopt, sequence.row, index);
    });
}

}  // namespace

Rule nonFinite() {
    return {.name = "non-finite",
            .holdsWhen = "no NaN or infinity appears",
            .view = RuleView::Inputs,
            .causes = {"mask-shape", "mask-causality", "non-finite"},
            .check = judgeNonFinite,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
