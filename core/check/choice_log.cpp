#include "core/check/choice_log.h"

#include <algorithm>

namespace genscope {
namespace {

constexpr size_t kMostChoices = 64;

/// Nothing unless the sequence feeds one new token, after a step of the program's own loop that gave logits.
std::optional<Taken> choiceIn(const FedSequence& sequence, const StepRecord& step, const StepRecord* previous) {
    const Entry& last = sequence.at(sequence.fed - 1);
    const bool isCached = sequence.fed == 1 && sequence.goesOn();
    const bool feedsAllAgain = sequence.past == 0 && last.origin == Origin::Generated && previous != nullptr &&
                               std::ssize(previous->rowRecords) == step.rows;
    const RowRecord* outcome = isCached        ? sequence.lastStep->outcomeOf(*sequence.before)
                               : feedsAllAgain ? &previous->rowRecords[sequence.row]
                                               : nullptr;
    if (outcome == nullptr || !outcome->leastLikely || outcome->top.ids.empty() || last.id == kNoToken ||
        !last.isContent())
        return std::nullopt;
    Taken choice{isCached ? sequence.lastStep->step : previous->step, last.id, outcome->top, *outcome->leastLikely};
    if (isCached && outcome->likeliestFirst && !outcome->likeliest.empty())
        std::tie(choice.bestAtFirst, choice.bestBeforeLast) =
            std::pair(*outcome->likeliestFirst, outcome->likeliest.back());
    const int64_t draws = step.draws ? std::ssize(step.draws->drawn) : 0;
    if (draws == step.rows || draws == 1) {
        const int64_t at = draws == 1 ? 0 : sequence.row;
        choice.draw = {step.draws->drawn[at], step.draws->likeliest[at], step.draws->peak[at], step.draws->width};
        choice.sharesDraw = draws < step.rows;
    }
    return choice;
}

}  // namespace

bool Taken::isAmongTop() const {
    return std::ranges::count(top.ids, token) > 0;
}

void ChoiceLog::add(const StepRecord& step, const ModelInfo& model, const Ledger& ledger) {
    beams_.add(step, ledger);
    std::vector<std::optional<Taken>> choices;
    for (const FedSequence& sequence : ledger.sequences()) {
        if (sequence.asked == nullptr && !step.pool && step.fed > 0 && std::ssize(step.sequences) == step.rows)
            choices.push_back(choiceIn(sequence, step, ledger.recent(0)));
    }
    const bool hasAny = std::ranges::any_of(choices, [](const auto& each) { return each.has_value(); });
    if (!hasAny || rows_.size() != choices.size()) {
        rows_.assign(hasAny ? choices.size() : 0, {});
        hasEnded_.assign(rows_.size(), false);
    }
    for (size_t row = 0; row < rows_.size(); ++row) {
        std::optional<Taken>& choice = choices[row];
        if (!choice) continue;
        hasEnded_[row] = hasEnded_[row] || isEos(model, choice->token) ||
                         (model.tokens.chat && model.tokens.chat->endOfTurn == choice->token);
        // A lone row has no others to wait for, so its pad token is a choice.
        if (hasEnded_[row] || (choice->token == model.tokens.pad && rows_.size() > 1)) continue;
        if (rows_[row].size() == kMostChoices) rows_[row].erase(rows_[row].begin());
        rows_[row].push_back(std::move(*choice));
    }
}

}  // namespace genscope
