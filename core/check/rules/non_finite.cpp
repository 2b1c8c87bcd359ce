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

std::string likelyCause(const Evidence& seen) {
    for (const FedEmbedding& fed : seen.step.embeddings) {
        if (std::isfinite(fed.norm)) continue;
        return fmt::format("It came in with embedding row {}{}. Look at what made that row",
                           fed.segmentRow.value_or(fed.index), seen.ofRow(fed.row));
    }
    const StepRecord& step = seen.step;
    const auto first = std::ranges::find_if(step.layers, [](const LayerRecord& layer) { return layer.nonFinite > 0; });
    const MaskRecord* mask = first != step.layers.end() && first->mask ? &step.masks[*first->mask] : nullptr;
    for (int64_t place = 0;
         mask != nullptr && mask->kind != kRecurrent && fits(*mask, step) && place < std::ssize(first->norm.values);
         ++place) {
        if (std::isfinite(first->norm.values[place]) || !slotsSeen(*mask, place / step.fed, place % step.fed).empty())
            continue;
        return fmt::format(
            "In layer {}, the query at slot {}{} sees no key at all, and a softmax over nothing is NaN, which "
            "then spreads through its values. Let every query see itself, or mask with a finite number",
            first->layer, step.past + place % step.fed, seen.ofRow(place / step.fed));
    }
    return seen.model.dtype == "float16"
               ? "float16 overflows at 65504, which large activations reach. Try bfloat16 or float32"
               : "Look for a query that sees no key, a cache that was never zeroed, or a damaged weight";
}

Outcome judgeNonFinite(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const auto observe = [&](const std::string& where, std::optional<int64_t> layer, int64_t row, int64_t index) {
        const SequenceRecord& sequence = step.sequenceAt(row, index);
        const int64_t slot = sequence.past + index - sequence.begin;
        return Observation{
            .facts = fmt::format("At step {}, a NaN or an infinity first appears in {}, at slot {}{}. {}.", step.step,
                                 where, slot, seen.of(sequence), likelyCause(seen)),
            .layer = layer,
            .row = row,
            .marks = {{.row = row, .slot = slot, .expected = "finite values", .seen = "NaN or infinity"}},
            .request = sequence.request};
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
