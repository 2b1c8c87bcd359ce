#include <fmt/format.h>

#include "core/check/rule.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

const char* likelyCause(const Evidence& seen, int64_t row, int64_t slot, int64_t position, int64_t expected) {
    if (!seen.row(row).padding.empty() && position == slot) {
        return "The positions count the padding too. Derive them from the mask: mask.cumsum(-1) - 1";
    }
    if (position == 0 && slot > seen.step.past) {
        return "If these are packed sequences, the mask does not keep them apart. Give each its own block of the mask, "
               "or run without a cache";
    }
    return position < expected
               ? "The loop probably does not advance its positions. Count them on from the cache's length"
               : "The loop probably advances its positions twice, or did not rewind them with the "
                 "cache. Count them on from the cache's length";
}

/// Nothing where any position would do, or it cannot be known.
std::optional<int64_t> duePosition(const Evidence& seen, std::span<const LayerMask> masks, int64_t row, int64_t index) {
    const HeldRow& held = seen.row(row);
    const auto before = predecessorOf(held, seen.step, masks, row, index);
    if (!before) return seen.model.positions == "learned" ? std::optional<int64_t>(0) : std::nullopt;
    if (!held.knows(*before) || !held.at(*before).position) return std::nullopt;
    return *held.at(*before).position + 1;
}

}  // namespace

Outcome positionContinuity(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (seen.model.positions == "none") return {};
    if (step.positions.shape.empty()) return unchecked("the model's positions could not be read");
    const std::vector<LayerMask> masks = attentionMasks(step, seen.model);
    Outcome outcome;
    for (int64_t row = 0; row < step.rows; ++row) {
        for (int64_t index = 0; index < step.fed; ++index) {
            const Entry& entry = seen.fed(row, index);
            if (!entry.isContent() || !entry.position) continue;
            const auto due = duePosition(seen, masks, row, index);
            if (!due || due == entry.position) continue;
            const int64_t slot = step.past + index;
            if (!outcome) {
                outcome = {.message = fmt::format("Step {} gave slot {}{} position {}, where {} was due. {}.",
                                                  step.step, slot, seen.ofRow(row), *entry.position, *due,
                                                  likelyCause(seen, row, slot, *entry.position, *due)),
                           .row = row};
            }
            if (outcome->marks.size() == kMaxMarks) return outcome;
            outcome->marks.push_back({.row = row,
                                      .slot = slot,
                                      .expected = fmt::format("position {}", *due),
                                      .seen = std::to_string(*entry.position)});
        }
    }
    return outcome;
}

}  // namespace genscope::rules
