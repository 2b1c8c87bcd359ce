#include "ui/charts/token_flow.h"

namespace genscope::ui {

void TokenFlow::add(const StepOutline& step) {
    ++stepsAdded_;
    for (int64_t row = 0; row < step.rows && !step.failed; ++row) addRow(step, row);
}

void TokenFlow::addRow(const StepOutline& step, int64_t row) {
    const auto [entry, isFirst] = open_.try_emplace({step.model, row});
    Open& open = entry->second;
    const int64_t end = open.firstSlot + std::ssize(open.bySlot);
    // A cache that evicts is shorter than its sequence, and a step that writes beyond the end takes nothing back.
    const bool evicted = step.past > 0 && !step.slots.empty() && step.slots.front() >= end;
    const int64_t past = evicted ? std::max(step.past, end) : step.past;
    const auto repeats = [&](int64_t index) {
        const int64_t place = past + index - open.firstSlot;
        if (index >= step.fed || !Range{0, std::ssize(open.bySlot)}.contains(place)) return false;
        return paragraphs_[open.paragraph].chips[open.bySlot[place]].id == step.idAt(row, index);
    };
    int64_t kept = 0;
    while (!isFirst && repeats(kept)) ++kept;
    // A cache that starts over holds a new sequence, unless the step feeds all of the old one and more.
    const bool startsOver = past <= open.firstSlot && !(past + kept == end && kept < step.fed);
    if (isFirst || startsOver || past > end) {
        open = {paragraphs_.size(), past};
        paragraphs_.push_back({step.model, row});
        kept = 0;
    }
    std::vector<Chip>& chips = paragraphs_[open.paragraph].chips;
    if (!chips.empty() && chips.back().fate == Chip::Fate::Next) {
        chips.back().fate = Chip::Fate::Dropped;
        if (kept < step.fed && chips.back().id == step.idAt(row, kept)) chips.pop_back();
    }
    for (; open.firstSlot + std::ssize(open.bySlot) > past + kept; open.bySlot.pop_back()) {
        chips[open.bySlot.back()].fate = Chip::Fate::Dropped;
    }
    int64_t embeddings = 0;
    for (int64_t index = kept; index < step.fed; ++index) {
        const Origin origin = step.originAt(row, index);
        open.bySlot.push_back(chips.size());
        chips.push_back(
            {step.step, past + index, step.idAt(row, index), origin == Origin::Embedding ? embeddings++ : 0, origin});
    }
    if (step.chosen[row] != kNoToken) {
        chips.push_back({step.step, past + step.fed, step.chosen[row], 0, Origin::Generated, Chip::Fate::Next});
    }
}

}  // namespace genscope::ui
