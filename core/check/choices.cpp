#include "core/check/choices.h"

#include <fmt/format.h>

namespace genscope {
namespace {

/// A sample or a text matches another prediction now and then, but not so often in a row.
constexpr int kTimesToTell = 3;

/// The first slot that was fed in the same step as this one.
int64_t startOfStep(const History& held, int64_t slot) {
    while (held.knows(slot - 1) && held.at(slot - 1).step == held.at(slot).step) --slot;
    return slot;
}

/// The first draft in `slots` that was not the model's own token, if the token after them is the model's in its place.
std::optional<int64_t> rejectedIn(const History& held, Range slots) {
    for (int64_t slot = slots.begin; slot + 1 < slots.end && held.at(slot).likeliest != kNoToken; ++slot) {
        const int64_t due = held.at(slot).likeliest;
        if (held.at(slot + 1).id == due) continue;
        return held.at(slots.end).id == due ? std::optional(slot + 1) : std::nullopt;
    }
    return std::nullopt;
}

}  // namespace

Outcome choosesElsewhere(const Evidence& seen, const FedSequence& sequence) {
    const History& held = *sequence.held;
    const int64_t first = endOf(sequence) - kTimesToTell;
    if (sequence.asked != nullptr || sequence.past > 0 || first < 2 || seen.step.step < kTimesToTell) return {};
    const RowRecord* outcome = seen.step.outcomeOf(sequence);
    if (outcome == nullptr || outcome->choiceIndex != sequence.begin + sequence.fed - 1) return {};
    const auto bestAt = [&](int64_t slot) {
        const int64_t place = std::ssize(outcome->likeliest) - (endOf(sequence) - 1 - slot);
        return place < 0 ? kNoToken : outcome->likeliest[place];
    };
    const auto alwaysFrom = [&](auto source) {
        int apart = 0;  // from the last position's best
        for (int64_t slot = first; slot < endOf(sequence); ++slot) {
            const Entry& entry = held.at(slot);
            if (entry.origin != Origin::Generated || entry.id != bestAt(source(slot))) return false;
            apart += entry.id != bestAt(slot - 1) ? 1 : 0;
        }
        return apart + 1 >= kTimesToTell;
    };
    const bool isFirst = alwaysFrom([](int64_t) { return 0; });
    if (!isFirst && !alwaysFrom([](int64_t slot) { return slot - 2; })) return {};
    const int64_t since = seen.step.step - kTimesToTell;
    return Observation{
        .facts = fmt::format("From step {} on, each new token{} is the top token at the {}, not at the last position.",
                             since, seen.of(sequence), isFirst ? "first position" : "position before the last"),
        .cause = "The loop reads the logits of the wrong position.",
        .fix = "Use logits[:, -1].",
        .row = sequence.row,
        .since = since,
        .isWarning = true};
}

Outcome keepsRejected(const Evidence& seen, const FedSequence& sequence) {
    const History& held = *sequence.held;
    Range drafts{sequence.past, sequence.past};
    int64_t end = sequence.past;
    bool isTelling = false;  // the same token may also be the best after all the drafts
    for (int time = 0; time < kTimesToTell; ++time) {
        if (sequence.asked != nullptr || !held.knows(end - 1)) return {};
        const Range step{startOfStep(held, end - 1), end};
        const auto rejected = rejectedIn(held, step);
        if (!rejected) return {};
        drafts = {*rejected, end};
        isTelling = isTelling || held.at(end).id != held.at(end - 1).likeliest;
        end = step.begin;
    }
    if (!isTelling) return {};
    const int64_t since = held.at(drafts.end).step;
    const Mark mark{
        .row = sequence.row, .slot = drafts.begin, .expected = "the model's own token", .seen = "a rejected draft"};
    return Observation{
        .facts = fmt::format("Step {} fed the model's own token to replace a rejected draft{}, but the cache still "
                             "holds the rejected draft tokens in {}.",
                             since, seen.of(sequence), describeSlots({drafts})),
        .fix = hasLayerTaking(seen.model, kRecurrent)
                   ? "A recurrent state cannot be cropped. Save a copy before the draft, and replay accepted tokens."
                   : "Crop the KV cache to the accepted tokens.",
        .row = sequence.row,
        .marks = {mark},
        .since = since};
}

Outcome leavesBeamsCache(const Evidence& seen, const FedSequence& sequence) {
    const auto stray = seen.choices.beams().stray();
    if (!stray || stray->row != sequence.row) return {};
    return Observation{
        .facts = fmt::format(
            "The loop takes its tokens as a beam search does. At step {}, row {} feeds {}, which continues the beam of "
            "row {}, but the cache under it is that of row {}, which holds other tokens.",
            stray->step, stray->row, seen.quoter.quote(stray->token), stray->beam, stray->cache),
        .cause = "The beams are reordered, and the cache is not reordered with them.",
        .fix = "After each choice, reorder the cache by the beams' parents, as in cache.reorder_cache(parents).",
        .row = stray->row,
        .since = stray->step};
}

std::vector<const char*> deliberateUsesIn(const Evidence& seen) {
    std::vector<const char*> notes;
    const auto& chat = seen.model.tokens.chat;
    const FedSequence* first = seen.sequences().empty() ? nullptr : seen.sequences().data();
    if (chat && chat->endOfTurn && first != nullptr && first->past == 0 && first->asked != nullptr &&
        !first->asked->prompts.empty() && std::ranges::count(first->asked->prompts[0].ids, *chat->endOfTurn) == 0)
        notes.push_back("the model has a chat template, and a prompt does not use it");
    for (const std::vector<Taken>& row : seen.choices.rows()) {
        const auto isGiven = [](const Taken& each) { return !each.draw && !each.isAmongTop(); };
        if (row.size() >= kTimesToTell && 2 * std::ranges::count_if(row, isGiven) > std::ssize(row))
            notes.push_back("the loop feeds tokens that the model finds unlikely, as it would to score a known text");
    }
    if (seen.choices.isPastEos()) notes.push_back("the loop goes on past an EOS, or past the end of a turn");
    return notes;
}

}  // namespace genscope
