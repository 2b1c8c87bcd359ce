#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

/// The slot, if the logits that were recorded are those of padding.
std::optional<int64_t> predictedFromPadding(const StepRecord& step, const SequenceRecord& sequence) {
    const RowRecord* outcome = step.outcomeOf(sequence);
    const auto index = outcome == nullptr ? std::nullopt : outcome->choiceIndex;
    if (!index || step.originAt(sequence.row, *index) != Origin::Padding) return std::nullopt;
    return sequence.past + *index - sequence.begin;
}

Observation chosenFromPadding(const Evidence& seen, int64_t step, int64_t row, int64_t slot) {
    return {.facts = fmt::format("Step {} chose the next token{} from the logits of slot {}, which is padding.", step,
                                 seen.ofRow(row), slot),
            .cause = "The batch is probably padded on the right.",
            .fix = "Set the tokenizer to pad on the left.",
            .row = row,
            .marks = {{.row = row, .slot = slot, .expected = "a real token", .seen = "padding"}},
            .since = step};
}

Outcome choice(const Evidence& seen, const FedSequence& sequence) {
    const StepRecord& step = seen.step;
    if (const auto slot = predictedFromPadding(step, sequence); slot && step.chosenFor(sequence) != kNoToken)
        return chosenFromPadding(seen, step.step, sequence.row, *slot);
    // A hand-written loop shows its choice only by what it feeds next.
    if (!sequence.goesOn() || sequence.lastStep->choseAny() || sequence.fed != 1) return {};
    const StepRecord& last = *sequence.lastStep;
    const int64_t parent = sequence.before->row;
    const auto slot = predictedFromPadding(last, *sequence.before);
    if (!slot || !sequence.at(0).isContent()) return {};
    const bool hadContent = last.origins[parent].find_first_not_of('_') != std::string::npos;
    if (!hadContent || !sequence.held->knows(*slot) || sequence.held->at(*slot).likeliest != sequence.at(0).id)
        return {};
    return chosenFromPadding(seen, last.step, parent, *slot);
}

Outcome attention(const Evidence& seen, const LayerMask& taken, const FedSequence& sequence) {
    const int64_t row = sequence.row;
    const StepRecord& step = seen.step;
    Outcome outcome;
    for (int64_t index = 0; index < sequence.fed; ++index) {
        if (!sequence.at(index).isContent()) continue;
        const Runs visible = slotsSeen(*taken.mask, row, sequence.begin + index);
        const Runs pads = intersect(visible, sequence.held->padding);
        // A query that misses its own key has a misplaced mask, which is for mask-causality to say.
        if (pads.empty() || !holds(visible, sequence.past + index)) continue;
        if (!outcome) {
            outcome = {.facts = fmt::format("At step {}, the query at slot {}{} in layer {} sees the padding in {}.",
                                            step.step, sequence.past + index, seen.of(sequence), taken.layer,
                                            describeSlots(pads)),
                       .fix = "Pass and extend the padding mask at every step. Do not drop it or reset it to all ones.",
                       .layer = taken.layer,
                       .row = row};
        }
        if (outcome->marks.size() == kMaxMarks) break;
        outcome->marks.push_back(
            {.row = row, .slot = sequence.past + index, .mask = taken.mask->kind, .slots = subtract(visible, pads)});
    }
    return outcome;
}

Outcome recurrence(const Evidence& seen, const FedSequence& sequence) {
    const int64_t row = sequence.row;
    const StepRecord& step = seen.step;
    const Runs fed{{sequence.past, sequence.past + step.fed}};
    // Padding after the last real position can harm nothing that is read.
    const auto lastReal = step.origins[row].find_last_not_of('_');
    const bool leads = !sequence.held->realBefore(sequence.past);
    const int64_t end = lastReal != std::string::npos ? static_cast<int64_t>(lastReal) : leads ? step.fed : 0;
    const int64_t pads = countIn(intersect(Runs{{sequence.past, sequence.past + end}}, sequence.held->padding));
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            const auto& state = shard.state;
            if (!state || state->length != step.fed || std::ssize(state->padding) != step.rows) continue;
            if (state->padding[row] >= pads) continue;
            return Observation{
                .facts = fmt::format(
                    "At step {}, {}{} entered the recurrent state of layer {}, which affects every later token.",
                    step.step, countOf(pads - state->padding[row], "padding position"), seen.of(sequence), layer.layer),
                .fix = "Pass the padding mask to the recurrent layers, not only to the attention layers.",
                .layer = layer.layer,
                .row = row,
                .marks = {{.row = row, .mask = kRecurrent, .slots = subtract(fed, sequence.held->padding)}}};
        }
    }
    return {};
}

/// A mask zeroes what padding puts into a state. It does not stop the state's decay, or the convolution's shift.
Outcome gapInRecurrence(const Evidence& seen, const FedSequence& sequence) {
    const History& held = *sequence.held;
    const auto recurs = std::ranges::find_if(
        seen.step.layers, [](const LayerRecord& layer) { return !layer.shards.empty() && layer.shards[0].state; });
    for (const Range run : recurs == seen.step.layers.end() ? Runs() : held.padding) {
        if (run.begin <= held.first || !Range{sequence.past, endOf(sequence)}.contains(run.end)) continue;
        return Observation{
            .facts = fmt::format(
                "At step {}, slot {}{} follows {} between real tokens. Even when masked, such padding still decays the "
                "recurrent state of layer {} and shifts zeros into its convolution window.",
                seen.step.step, run.end, seen.of(sequence), countOf(run.size(), "padding position"), recurs->layer),
            .fix = "Put all padding before the first real token, or run the rows one at a time.",
            .layer = recurs->layer,
            .row = sequence.row,
            .marks = {{.row = sequence.row, .slot = run.end, .expected = "no padding before it", .seen = "padding"}},
            .isSuspicion = true};
    }
    return {};
}

Outcome judgeMaskPadding(const Evidence& seen) {
    const std::vector<LayerMask> masks = attentionMasks(seen.step, seen.model);
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        if (sequence.held->padding.empty()) return {};
        if (Outcome outcome = choice(seen, sequence)) return outcome;
        for (const LayerMask& taken : masks) {
            if (Outcome outcome = attention(seen, taken, sequence)) return outcome;
        }
        if (sequence.fed != seen.step.fed) return {};
        Outcome entered = recurrence(seen, sequence);
        return entered ? entered : gapInRecurrence(seen, sequence);
    });
}

}  // namespace

Rule maskPadding() {
    return {.name = "mask-padding",
            .holdsWhen = "padding is not attended to, enters no recurrent state, and does not supply the next token",
            .view = RuleView::Masks,
            .causes = {"input-continuity", "mask-shape"},
            .check = judgeMaskPadding,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
