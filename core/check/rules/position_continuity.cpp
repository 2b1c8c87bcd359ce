#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

/// Whether the two slots before it have this position too. One repeat alone may be a count that lags.
bool standsStill(const FedSequence& sequence, int64_t offset, int64_t position) {
    const int64_t slot = sequence.past + offset;
    return sequence.held->knows(slot - 2) && sequence.held->at(slot - 1).position == position &&
           sequence.held->at(slot - 2).position == position;
}

constexpr const char* kCountOn = "Start the position ids at the cache length.";

Cause likelyCause(const Evidence& seen, std::span<const LayerMask> masks, const FedSequence& sequence, int64_t offset,
                  int64_t position, int64_t expected) {
    const int64_t slot = sequence.past + offset;
    if (seen.step.positionAt(sequence.row, sequence.begin + offset) == expected) {
        return {"The step was given the right position id, but the model applied a different one.",
                "Index the model's position table or rotary table with the position ids that are passed."};
    }
    const bool hasImage = std::ranges::any_of(sequence.held->entries,
                                              [](const Entry& entry) { return entry.isRow() && !entry.position; });
    const int64_t pads = countIn(sequence.held->padding);
    if (pads > 0 && position == expected - pads && (pads > 1 || hasImage))
        return {fmt::format("The row's padding of {} is subtracted twice.", countOf(pads, "position")),
                "Subtract it either in the position ids or in their offset, not in both."};
    if (seen.model.positionAxes > 1 && hasImage && position != 0) {
        const bool hasOthers = sequence.id >= seen.step.rows || seen.ledger.recent(0) != sequence.lastStep;
        const std::string law = "After an image, an M-RoPE position is the slot plus rope_deltas, but ";
        if (position == slot - pads || position == slot)
            return {law + "the delta was probably dropped.", "Add this sequence's delta."};
        if (hasOthers) {
            return {law + "the model keeps only the latest delta, which is probably another request's.",
                    "Save each sequence's own delta, and restore it before its step."};
        }
        return {law + "the delta that was used is not this row's.",
                "Set it to the prompt's last position, plus 1, minus the prompt's length."};
    }
    if (!sequence.held->padding.empty() && position == slot)
        return {"The position ids count the padding too.", "Derive them from the attention mask: mask.cumsum(-1) - 1."};
    if (position == 0 && offset > 0)
        return {.fix = "If these are packed sequences, keep them apart with a block mask, or run without a cache."};
    for (const LayerMask& taken : masks) {
        const KeyRead* read = findRead(*taken.mask, sequence.index);
        if (read == nullptr) continue;
        // It then seems to go on from the sequence whose keys it reads.
        if (holds(read->lost, slot) && position < expected && sequence.held->knows(position)) {
            return {
                fmt::format("Attention is not handed the step's own keys. In their place it reads those that step {} "
                            "wrote at the same positions, for an earlier request.",
                            sequence.held->at(position).step),
                "Read the cache from where this request's keys were written. In a paged cache, go through its block "
                "table."};
        }
        if (const int64_t lost = countIn(read->lost); lost > 0 && position == slot - lost) {
            return {fmt::format("The position is the cache length after {} evicted.",
                                countOf(lost, "key") + (lost == 1 ? " was" : " were")),
                    "Count all tokens fed so far, not only those that the cache keeps."};
        }
        const auto gap = std::ranges::find(read->strays, kUnwritten, &StrayKeys::kind);
        if (gap != read->strays.end() && position > expected && countIn(gap->places) == position - expected) {
            if (!read->written.empty() && gap->places[0].begin >= read->written.back().end) {
                return {fmt::format("The write position is too low: the step wrote over an earlier key, and attends to "
                                    "{} of the KV cache, which it never wrote.",
                                    describeSlots(gap->places)),
                        "Write the new keys after those that the cache holds."};
            }
            return {fmt::format("The write position is too high: the step also skipped {} of the KV cache, which it "
                                "attends to but never wrote.",
                                describeSlots(gap->places)),
                    "Pass the number of tokens fed before this step."};
        }
    }
    if (!masks.empty() && !masks[0].window && findRead(*masks[0].mask, sequence.index) == nullptr && position > 0) {
        const Runs hidden = subtract(subtract(Runs{{0, slot}}, sequence.held->padding),
                                     slotsSeen(*masks[0].mask, sequence.row, sequence.begin + offset));
        if (!hidden.empty() && countIn(hidden) == expected - position && hidden.back().end < slot) {
            return {fmt::format(
                        "The position ids are counted from the attention mask, which now hides the real tokens in {}.",
                        describeSlots(hidden)),
                    "Keep the mask of the earlier steps, and only extend it."};
        }
    }
    if (position == 0 && !masks.empty() && masks[0].mask->implied.empty() && sequence.lastStep != nullptr &&
        slotsSeen(*masks[0].mask, sequence.row, sequence.begin + offset) == Runs{{0, 1}}) {
        return {fmt::format("The position ids and the mask both start a new sequence, but the keys were written after "
                            "those of step {}, so the step reads that earlier sequence's keys instead of its own.",
                            sequence.lastStep->step),
                "Reset the cache's write position."};
    }
    if (position == 0) return {"The position ids probably restart from 0 at each call, ignoring the cache.", kCountOn};
    if (position < expected && standsStill(sequence, offset, position))
        return {"The loop probably does not advance its position ids.", kCountOn};
    if (position > expected && sequence.before != nullptr && sequence.before->past == sequence.past &&
        position == endOf(*sequence.before))
        return {"The cache is as long as it was before the last step, so it has not kept the keys of that step.",
                "Store each step's keys and values, or rewind the position ids with the cache."};
    if (position > expected && sequence.before != nullptr && endOf(*sequence.before) > sequence.past)
        return {"The cache was cropped, but the position ids were probably not rewound with it.", kCountOn};
    return {.fix = kCountOn};
}

/// Nothing where any position would do, or it cannot be known.
std::optional<int64_t> duePosition(const Evidence& seen, const History& held, int64_t slot) {
    const auto before = held.realBefore(slot);
    if (!before) return seen.model.positions == "learned" ? std::optional<int64_t>(0) : std::nullopt;
    if (!held.knows(*before) || !held.at(*before).position) return std::nullopt;
    return *held.at(*before).position + 1;
}

/// Within one prompt, no loop can have lost count. An image before the gap could have caused it, and so could padding,
/// if the positions are simply the slots.
bool skipsInPrompt(const Evidence& seen, const FedSequence& sequence, int64_t offset, int64_t due) {
    const bool isInPrompt = sequence.past == 0 ? sequence.held->realBefore(offset).has_value()
                                               : offset > 0 && sequence.at(offset - 1).origin == Origin::Prompt;
    if (!isInPrompt || seen.model.positionAxes != 1) return false;
    const auto given = seen.step.positionAt(sequence.row, sequence.begin + offset);
    const Entry& before = sequence.at(offset - 1);
    return !before.isRow() && (before.isContent() || given != offset) && given == sequence.at(offset).position &&
           given > due;
}

Outcome judgeKeys(const Evidence& seen, const FedSequence& sequence) {
    const StepRecord& step = seen.step;
    for (int64_t offset = 0; offset < sequence.fed && !step.keyPositions.values.empty(); ++offset) {
        const Entry& entry = sequence.at(offset);
        const int64_t position = step.keyPositions.values[sequence.row * step.fed + sequence.begin + offset];
        if (!entry.isContent() || entry.position.value_or(position) == position) continue;
        const int64_t slot = sequence.past + offset;
        return Observation{
            .facts = fmt::format("Step {} rotated the key of slot {}{} as position {}, expected {} as for its query.",
                                 step.step, slot, seen.of(sequence), position, *entry.position),
            .cause = "The position offset probably reaches only the query's rotation.",
            .fix = "Rotate queries and keys by the same positions.",
            .row = sequence.row,
            .marks = {{.row = sequence.row,
                       .slot = slot,
                       .expected = fmt::format("position {}", *entry.position),
                       .seen = std::to_string(position)}}};
    }
    return {};
}

Outcome judge(const Evidence& seen, std::span<const LayerMask> masks, const FedSequence& sequence) {
    if (sequence.guessed) return unchecked("the trace does not show what some steps continue from");
    const bool movesKeys = std::ranges::any_of(masks, [&](const LayerMask& taken) {
        const KeyRead* read = findRead(*taken.mask, sequence.index);
        return read != nullptr && !read->lost.empty() && !read->rotated.empty();
    });
    if (movesKeys) return unchecked("the KV cache re-rotates its keys to new positions when it evicts others");
    Outcome outcome;
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        const Entry& entry = sequence.at(offset);
        const int64_t slot = sequence.past + offset;
        if (!entry.isContent() || !entry.position) continue;
        const auto due = duePosition(seen, *sequence.held, slot);
        if (!due || due == entry.position) continue;
        const bool mayBeOnPurpose = skipsInPrompt(seen, sequence, offset, *due);
        if (!outcome || (outcome->isWarning && !mayBeOnPurpose)) {
            const int64_t ahead = *entry.position - *due;
            const std::string facts = fmt::format("Step {} gave slot {}{} position {}, expected {}, so it {} {}.",
                                                  seen.step.step, slot, seen.of(sequence), *entry.position, *due,
                                                  ahead > 0 ? "skips ahead by" : "lags behind by", std::abs(ahead));
            const Cause why = mayBeOnPurpose ? Cause{"The caller passed position ids with a gap in the prompt.",
                                                     "If the gap is there on purpose, ignore this warning."}
                                             : likelyCause(seen, masks, sequence, offset, *entry.position, *due);
            outcome = withCause(why, {.facts = facts, .row = sequence.row, .isWarning = mayBeOnPurpose});
        }
        if (outcome->marks.size() == kMaxMarks) break;
        outcome->marks.push_back({.row = sequence.row,
                                  .slot = slot,
                                  .expected = fmt::format("position {}", *due),
                                  .seen = std::to_string(*entry.position)});
    }
    if (!outcome) outcome = judgeKeys(seen, sequence);
    const bool isUnread = !seen.step.appliedPositions.values.empty() &&
                          std::ranges::any_of(std::span(sequence.held->entries).last(sequence.fed),
                                              [](const Entry& entry) { return entry.isContent() && !entry.position; });
    return outcome || !isUnread ? outcome : unchecked("some positions that the model applied could not be read");
}

Outcome judgePositionContinuity(const Evidence& seen) {
    if (seen.model.positions == "none") return {};
    if (seen.step.positions.shape.empty()) return unchecked("the model's position ids could not be read");
    const std::vector<LayerMask> masks = attentionMasks(seen.step, seen.model);
    return gravestAmong(seen, [&](const FedSequence& sequence) { return judge(seen, masks, sequence); });
}

}  // namespace

Rule positionContinuity() {
    return {.name = "position-continuity",
            .holdsWhen = "position ids continue from the sequence's last position",
            .view = RuleView::Cache,
            .causes = {"input-continuity", "position-count", "cache-growth", "mask-padding", "input-mutated"},
            .check = judgePositionContinuity,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
