#include "core/charts/token_flow.h"

namespace genscope {

void TokenFlow::add(const StepOutline& step, const RunIndex& runIndex) {
    stepsAdded_ = step.step + 1;
    // A failed step's tokens show until another step has fed some, so that its prompt can be read.
    if (step.listed() == 0 || (step.failed && !paragraphs_.empty())) return;
    if (std::exchange(hasOnlyFailed_, step.failed)) {
        paragraphs_.clear();
        open_.clear();
    }
    const std::vector<RowPart> parts = runIndex.partsOf(step);
    reorder(step.model, parts);
    for (const RowPart& part : parts) addPart(step, part);
}

/// Each beam takes over the history of the one that it goes on from.
void TokenFlow::reorder(int64_t model, std::span<const RowPart> parts) {
    std::map<int64_t, std::pair<Open, std::vector<Chip>>> taken;
    for (const RowPart& part : parts) {
        const auto from = part.fromRow ? open_.find({model, *part.fromRow}) : open_.end();
        if (from != open_.end()) taken[part.row] = {from->second, paragraphs_[from->second.paragraph].chips};
    }
    for (auto& [row, history] : taken) {
        const auto [entry, isNew] = open_.try_emplace({model, row}, Open{paragraphs_.size()});
        if (isNew) paragraphs_.push_back({model, row});
        entry->second = {entry->second.paragraph, history.first.firstSlot, std::move(history.first.bySlot)};
        paragraphs_[entry->second.paragraph].chips = std::move(history.second);
    }
}

void TokenFlow::addPart(const StepOutline& step, const RowPart& part) {
    const auto [sequence, row, begin, fed, past, fromRow] = part;
    const bool isFlat = fed < step.fed || open_.contains({step.model, -1 - sequence});
    const auto [entry, isFirst] = open_.try_emplace({step.model, isFlat ? -1 - sequence : row});
    Open& open = entry->second;
    const int64_t end = open.firstSlot + std::ssize(open.bySlot);
    const auto repeats = [&](int64_t index) {
        const int64_t place = part.past + index - open.firstSlot;
        if (index >= part.fed || !Range{0, std::ssize(open.bySlot)}.contains(place)) return false;
        return paragraphs_[open.paragraph].chips[open.bySlot[place]].id == step.idAt(part.row, part.begin + index);
    };
    int64_t kept = 0;
    while (!isFirst && repeats(kept)) ++kept;
    // A cache that starts over holds a new sequence, unless the step feeds all of the old one and more.
    const bool startsOver = past <= open.firstSlot && !(past + kept == end && kept < fed);
    if (isFirst || startsOver || past > end) {
        open = {paragraphs_.size(), past};
        paragraphs_.push_back({step.model, row});
        kept = 0;
    }
    std::vector<Chip>& chips = paragraphs_[open.paragraph].chips;
    if (!chips.empty() && chips.back().status == Chip::Status::Next) {
        chips.back().status = Chip::Status::Dropped;
        if (kept < fed && chips.back().id == step.idAt(row, begin + kept)) chips.pop_back();
    }
    for (; open.firstSlot + std::ssize(open.bySlot) > past + kept; open.bySlot.pop_back()) {
        chips[open.bySlot.back()].status = Chip::Status::Dropped;
    }
    int64_t embeddings = 0;
    for (int64_t index = kept; index < fed; ++index) {
        const Origin origin = step.originAt(row, begin + index);
        open.bySlot.push_back(chips.size());
        chips.push_back({step.step, past + index, step.idAt(row, begin + index),
                         origin == Origin::Embedding ? embeddings++ : 0, origin});
    }
    if (step.chosen[row] != kNoToken && begin + fed == step.fed) {
        chips.push_back({step.step, past + fed, step.chosen[row], 0, Origin::Generated, Chip::Status::Next});
    }
}

}  // namespace genscope
