#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

bool predictsFromPadding(const StepRecord& step, int64_t row) {
    if (step.rowRecords.empty()) return false;
    const auto& index = step.rowRecords[row].choiceIndex;
    return index && step.originAt(row, *index) == Origin::Padding;
}

Observation chosenFromPadding(const Evidence& seen, const StepRecord& step, int64_t row) {
    const int64_t slot = step.past + step.rowRecords[row].choiceIndex.value();
    return {.message = fmt::format("Step {} chose the next token{} from the logits of slot {}, which is padding. The "
                                   "batch is probably padded on the right. Pad on the left: padding_side='left'.",
                                   step.step, seen.ofRow(row), slot),
            .row = row,
            .marks = {{.row = row, .slot = slot, .expected = "a real token", .seen = "padding"}},
            .since = step.step};
}

Outcome choice(const Evidence& seen, int64_t row) {
    const StepRecord& step = seen.step;
    if (step.chosen[row] != kNoToken && predictsFromPadding(step, row)) return chosenFromPadding(seen, step, row);
    // A hand-written loop shows its choice only by what it feeds next.
    const StepRecord* before = seen.ledger.previous();
    const int64_t parent = step.parentOf(row);
    if (before == nullptr || parent >= before->rows || before->choseAny() || step.fed != 1) return {};
    if (!predictsFromPadding(*before, parent) || !seen.fed(row, 0).isContent()) return {};
    const bool hadContent = before->origins[parent].find_first_not_of('_') != std::string::npos;
    const auto& top = before->rowRecords[parent].top.ids;
    if (!hadContent || top.empty() || top[0] != seen.fed(row, 0).id) return {};
    return chosenFromPadding(seen, *before, parent);
}

Outcome attention(const Evidence& seen, const LayerMask& taken, int64_t row) {
    const StepRecord& step = seen.step;
    Outcome outcome;
    for (int64_t index = 0; index < step.fed; ++index) {
        if (!seen.fed(row, index).isContent()) continue;
        const Runs visible = seenSlots(*taken.mask, row, index);
        const Runs pads = intersect(visible, seen.row(row).padding);
        // A query that misses its own key has a misplaced mask, which is for mask-causality to say.
        if (pads.empty() || !holds(visible, step.past + index)) continue;
        if (!outcome) {
            outcome = {
                .message = fmt::format("At step {}, the query at slot {}{} sees slots {} in layer {}, which are "
                                       "padding. The padding mask was probably dropped, or rebuilt as all "
                                       "ones. Pass it at every step, extended by what is fed.",
                                       step.step, step.past + index, seen.ofRow(row), formatRuns(pads), taken.layer),
                .layer = taken.layer,
                .row = row};
        }
        if (outcome->marks.size() == kMaxMarks) break;
        outcome->marks.push_back(
            {.row = row, .slot = step.past + index, .mask = taken.mask->kind, .slots = subtract(visible, pads)});
    }
    return outcome;
}

Outcome recurrence(const Evidence& seen, int64_t row) {
    const StepRecord& step = seen.step;
    const Runs fed{{step.past, step.past + step.fed}};
    // Padding after the last real position can harm nothing that is read.
    const auto lastReal = step.origins[row].find_last_not_of('_');
    const bool leads = !seen.row(row).realBefore(step.past);
    const int64_t end = lastReal != std::string::npos ? static_cast<int64_t>(lastReal) : leads ? step.fed : 0;
    const int64_t pads = countIn(intersect(Runs{{step.past, step.past + end}}, seen.row(row).padding));
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            const auto& state = shard.state;
            if (!state || state->length != step.fed || std::ssize(state->padding) != step.rows) continue;
            if (state->padding[row] >= pads) continue;
            return Observation{
                .message = fmt::format("At step {}, {}{} entered the state of layer {}, where they stay for good. The "
                                       "padding mask probably reaches only the attention layers. Hand it to the "
                                       "recurrent ones too.",
                                       step.step, countOf(pads - state->padding[row], "padding position"),
                                       seen.ofRow(row), layer.layer),
                .layer = layer.layer,
                .row = row,
                .marks = {{.row = row, .mask = kRecurrent, .slots = subtract(fed, seen.row(row).padding)}}};
        }
    }
    return {};
}

}  // namespace

Outcome maskPadding(const Evidence& seen) {
    const std::vector<LayerMask> masks = attentionMasks(seen.step, seen.model);
    for (int64_t row = 0; row < seen.step.rows; ++row) {
        if (seen.row(row).padding.empty()) continue;
        if (Outcome outcome = choice(seen, row)) return outcome;
        for (const LayerMask& taken : masks) {
            if (Outcome outcome = attention(seen, taken, row)) return outcome;
        }
        if (Outcome outcome = recurrence(seen, row)) return outcome;
    }
    return {};
}

}  // namespace genscope::rules
