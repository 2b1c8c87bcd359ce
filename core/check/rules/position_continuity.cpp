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

std::string likelyCause(const Evidence& seen, std::span<const LayerMask> masks, const FedSequence& sequence,
                        int64_t offset, int64_t position, int64_t expected) {
    const int64_t slot = sequence.past + offset;
    if (seen.step.positionAt(sequence.row, sequence.begin + offset) == expected) {
        return "The step was told the right position, but the model applied this one. Its table of positions or "
               "rotations is probably cut from the wrong place. Index it with the positions given";
    }
    const bool hasImage = std::ranges::any_of(sequence.held->entries,
                                              [](const Entry& entry) { return entry.isRow() && !entry.position; });
    const int64_t pads = countIn(sequence.held->padding);
    if (pads > 0 && position == expected - pads && (pads > 1 || hasImage))
        return fmt::format(
            "That is short by the row's {}, so it is taken off twice. Take it off either in the positions or in their "
            "offset",
            countOf(pads, "position") + " of padding");
    if (seen.model.positionAxes > 1 && hasImage && position != 0) {
        const bool hasOthers = sequence.id >= seen.step.rows || seen.ledger.recent(0) != sequence.lastStep;
        return std::string("After an image, M-RoPE positions are the slot plus rope_deltas, ") +
               (position == slot - pads || position == slot ? "and that was probably dropped. Add this sequence's delta"
                : hasOthers ? "and the delta that was used is probably another request's. The model keeps only the "
                              "latest. Keep each sequence's own, and restore it before its step"
                            : "and the delta that was used is not this row's. Make it the prompt's last position, plus "
                              "one, less its length");
    }
    if (!sequence.held->padding.empty() && position == slot) {
        return "The positions count the padding too. Derive them from the mask: mask.cumsum(-1) - 1";
    }
    if (position == 0 && offset > 0) {
        return "If these are packed sequences, the mask does not keep them apart. Give each its own block of the mask, "
               "or run without a cache";
    }
    for (const LayerMask& taken : masks) {
        const KeyRead* read = findRead(*taken.mask, sequence.index);
        if (read == nullptr) continue;
        if (const int64_t lost = countIn(read->lost); lost > 0 && position == slot - lost) {
            return fmt::format(
                "That is the length of the cache after {} evicted. Count the positions fed so far, and "
                "not those kept",
                countOf(lost, "key") + (lost == 1 ? " was" : " were"));
        }
        const auto gap = std::ranges::find(read->strays, kUnwritten, &StrayKeys::kind);
        if (gap != read->strays.end() && position > expected && countIn(gap->places) == position - expected) {
            return fmt::format(
                "It also skipped slot {} of the cache, and attends to that though it was never written. "
                "Pass the number of tokens fed before this step",
                formatRuns(gap->places));
        }
    }
    if (!masks.empty() && !masks[0].window && findRead(*masks[0].mask, sequence.index) == nullptr && position > 0) {
        const Runs hidden = subtract(subtract(Runs{{0, slot}}, sequence.held->padding),
                                     slotsSeen(*masks[0].mask, sequence.row, sequence.begin + offset));
        if (!hidden.empty() && countIn(hidden) == expected - position && hidden.back().end < slot) {
            return fmt::format(
                "The positions are counted from the mask, and that now hides slots {}, which hold real tokens. Keep "
                "the mask of the earlier steps, and only extend it",
                formatRuns(hidden));
        }
    }
    if (position == 0 && !masks.empty() && masks[0].mask->implied.empty() && sequence.lastStep != nullptr &&
        slotsSeen(*masks[0].mask, sequence.row, sequence.begin + offset) == Runs{{0, 1}}) {
        return fmt::format(
            "Its positions and its mask both begin a new sequence, but its keys were written after those that step {} "
            "left, so it reads that earlier sequence's keys and not its own. Reset the place where the cache writes",
            sequence.lastStep->step);
    }
    if (position == 0) {
        return "The positions probably start from 0 at each call, whatever the cache holds. Count them on from the "
               "cache's length";
    }
    if (position < expected && standsStill(sequence, offset, position))
        return "The loop probably does not advance its positions. Count them on from the cache's length";
    if (position < expected) {
        return fmt::format("That lags {} behind. Count the positions on from the cache's length", expected - position);
    }
    if (sequence.before != nullptr && endOf(*sequence.before) > sequence.past)
        return "The cache was cut back, and the positions were probably not rewound with it. Count them on from the "
               "cache's length";
    return fmt::format(
        "That skips {}, so the loop probably advances its count by more than it feeds. Count them on from the cache's "
        "length",
        countOf(position - expected, "position"));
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
    if (sequence.past != 0 || seen.model.positionAxes != 1 || !sequence.held->realBefore(offset)) return false;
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
            .facts = fmt::format("Step {} rotated the key of slot {}{} as position {}, where {} was due, as its query "
                                 "has it. The offset probably reaches only the query's rotation. Rotate both by the "
                                 "same positions.",
                                 step.step, slot, seen.of(sequence), position, *entry.position),
            .row = sequence.row,
            .marks = {{.row = sequence.row,
                       .slot = slot,
                       .expected = fmt::format("position {}", *entry.position),
                       .seen = std::to_string(position)}}};
    }
    return {};
}

Outcome judge(const Evidence& seen, std::span<const LayerMask> masks, const FedSequence& sequence) {
    if (sequence.guessed) return unchecked("it could not be seen what some steps go on from");
    const bool movesKeys = std::ranges::any_of(masks, [&](const LayerMask& taken) {
        const KeyRead* read = findRead(*taken.mask, sequence.index);
        return read != nullptr && !read->lost.empty() && !read->rotated.empty();
    });
    if (movesKeys) return unchecked("the cache turns its keys to new positions as it evicts others");
    Outcome outcome;
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        const Entry& entry = sequence.at(offset);
        const int64_t slot = sequence.past + offset;
        if (!entry.isContent() || !entry.position) continue;
        const auto due = duePosition(seen, *sequence.held, slot);
        if (!due || due == entry.position) continue;
        const bool mayBeMeant = skipsInPrompt(seen, sequence, offset, *due);
        if (!outcome || (outcome->isWarning && !mayBeMeant)) {
            const std::string cause = mayBeMeant ? "The caller gave the prompt positions with a gap, which may be meant"
                                                 : likelyCause(seen, masks, sequence, offset, *entry.position, *due);
            outcome = {.facts = fmt::format("Step {} gave slot {}{} position {}, where {} was due. {}.", seen.step.step,
                                            slot, seen.of(sequence), *entry.position, *due, cause),
                       .row = sequence.row,
                       .isWarning = mayBeMeant};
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
    return outcome || !isUnread ? outcome : unchecked("some of the positions that were applied could not be read");
}

Outcome judgePositionContinuity(const Evidence& seen) {
    if (seen.model.positions == "none") return {};
    if (seen.step.positions.shape.empty()) return unchecked("the model's positions could not be read");
    const std::vector<LayerMask> masks = attentionMasks(seen.step, seen.model);
    return gravestAmong(seen, [&](const FedSequence& sequence) { return judge(seen, masks, sequence); });
}

}  // namespace

Rule positionContinuity() {
    return {.name = "position-continuity",
            .holdsWhen = "a sequence's positions go on from its last one",
            .view = RuleView::Cache,
            .causes = {"input-continuity", "position-count", "cache-growth", "mask-padding", "input-mutated"},
            .check = judgePositionContinuity,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
