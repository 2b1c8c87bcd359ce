#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/choices.h"
#include "core/check/misreads.h"
#include "core/check/prompt_match.h"

namespace genscope::rules {
namespace {

using Entries = std::span<const Entry>;

/// Below this length, a stretch of a prompt can well repeat the one before it.
constexpr int64_t kTooLongForChance = 4;

bool same(Entries a, Entries b) {
    return std::ranges::equal(a, b, [](const Entry& x, const Entry& y) { return x.sameAs(y); });
}

Observation observe(const Evidence& seen, const FedSequence& sequence, const std::string& what, Cause why,
                    std::string expected, std::string fed) {
    const Mark mark{
        .row = sequence.row, .slot = sequence.past, .expected = std::move(expected), .seen = std::move(fed)};
    const std::string facts = fmt::format("Step {} fed {}", seen.step.step, what);
    return withCause(std::move(why), {.facts = facts, .row = sequence.row, .marks = {mark}});
}

Observation embeddingAgain(const Evidence& seen, const FedSequence& sequence, const Entry& entry) {
    return observe(seen, sequence,
                   fmt::format("{}{} again, but the KV cache already holds it.", entry.describe(), seen.of(sequence)),
                   {"The loop probably mistakes a decode step for prefill, because both have length 1.",
                    "Feed only the last sampled token."},
                   "the last sampled token", entry.describe());
}

Observation allAgain(const Evidence& seen, const FedSequence& sequence) {
    Observation observation = observe(
        seen, sequence,
        fmt::format("the whole sequence{} again from its start, but the KV cache already holds the first {}.",
                    seen.of(sequence), countOf(sequence.past, "position")),
        {"The loop passes all of its ids along with a filled cache.",
         fmt::format("Feed only ids[:, {}:]. If you repeat the prompt on purpose, allow this rule.", sequence.past)},
        countOf(std::max<int64_t>(sequence.fed - sequence.past, 0), "new position"), countOf(sequence.fed, "position"));
    observation.marks[0].slots = {{sequence.past, std::max(sequence.fed, sequence.past)}};
    return observation;
}

Observation unexpectedInput(const Evidence& seen, const FedSequence& sequence, const Entry& fed, const char* due) {
    return observe(seen, sequence,
                   fmt::format("{}{}, expected {}.", fed.id == kNoToken ? fed.describe() : "a different token",
                               seen.of(sequence), due),
                   {.fix = fmt::format("Feed what follows the {} in the KV cache. Check how the input is sliced, and "
                                       "that its buffer is not stale.",
                                       countOf(sequence.past, "position"))},
                   due, fed.describe());
}

/// The trace says what the loop was given, so there is nothing to infer.
Outcome againstInput(const Evidence& seen, const FedSequence& sequence) {
    std::vector<Entry> fed;
    std::ranges::copy_if(sequence.fedEntries(), std::back_inserter(fed), &Entry::isContent);
    const Entries input = seen.ledger.input(sequence.row);
    const Entries taken = input.first(std::min(seen.ledger.taken(sequence), std::ssize(input)));
    const Entries due = input.subspan(taken.size());
    if (fed.size() <= due.size() && same(fed, due.first(fed.size()))) {
        if (seen.step.chosenFor(sequence) == kNoToken || fed.size() == due.size()) return {};
        return observe(seen, sequence,
                       fmt::format("{}{} and chose a token, but {} were waiting. The rest never reached the model.",
                                   countOf(std::ssize(fed), "position"), seen.of(sequence), due.size()),
                       {.fix = "Feed everything that is not yet in the KV cache before choosing a token."},
                       countOf(std::ssize(due), "position"), countOf(std::ssize(fed), "position"));
    }
    if (fed.size() == 1 && fed[0].id == kNoToken && !taken.empty() && fed[0].sameAs(taken[0])) {
        return embeddingAgain(seen, sequence, fed[0]);
    }
    if (!taken.empty() && fed.size() >= taken.size() && same(taken, Entries(fed).first(taken.size()))) {
        return allAgain(seen, sequence);
    }
    if (!fed.empty() && fed.size() < due.size() && same(fed, due.last(fed.size())) && !taken.empty()) {
        return observe(seen, sequence,
                       fmt::format("only the last {}{}, but {} were waiting. The rest never reached the model.",
                                   countOf(std::ssize(fed), "position"), seen.of(sequence), due.size()),
                       {"The loop probably treats every step with a cache as a decode step.",
                        "Feed everything that is not yet in the KV cache."},
                       countOf(std::ssize(due), "position"), countOf(std::ssize(fed), "position"));
    }
    const bool choiceDue = !due.empty() && due[0].origin == Origin::Generated;
    return unexpectedInput(seen, sequence, fed[0], choiceDue ? "the last sampled token" : "the next part of the input");
}

/// What the step before chose, or else found likeliest.
int64_t likeliest(const FedSequence& sequence) {
    const int64_t chosen = sequence.lastStep->chosenFor(*sequence.before);
    const RowRecord* outcome = sequence.lastStep->outcomeOf(*sequence.before);
    return chosen != kNoToken || outcome == nullptr || outcome->top.ids.empty() ? chosen : outcome->top.ids[0];
}

bool refeedsAll(const Evidence& seen, const FedSequence& sequence) {
    const Entries entries = sequence.held->entries;
    const int64_t past = sequence.past;
    if (sequence.held->first != 0 || sequence.fed < past || sequence.at(0).origin == Origin::Generated) return false;
    const Entries held = entries.first(past);
    if (std::ranges::none_of(held, &Entry::isContent) || !same(held, entries.subspan(past, past))) return false;
    const Request* request = sequence.request ? seen.ledger.findRequest(*sequence.request) : nullptr;
    const bool isNextChunk = request != nullptr && !request->settings.empty() && !sequence.lastStep->choseAny() &&
                             sequence.request == sequence.before->request;
    if (isNextChunk && sequence.fed == past) return false;
    const bool thenTheLikeliest = sequence.fed > past && sequence.at(past).id == likeliest(sequence);
    const bool varies = std::ranges::any_of(held, [&](const Entry& entry) { return !entry.sameAs(held[0]); });
    return thenTheLikeliest || held[0].id == kNoToken || (past >= kTooLongForChance && varies);
}

/// Whether all but the last of what a step fed repeats the end of the cache.
bool overlaps(const History& held, const SequenceRecord& fed) {
    const int64_t count = fed.fed - 1;
    if (count < 1 || !held.knows(fed.past - count)) return false;
    const Entries around = Entries(held.entries).subspan(fed.past - count - held.first, 2 * count);
    return around[0].isContent() && same(around.first(count), around.last(count));
}

/// A recording: only what the loop chose, and what the cache holds, can tell.
Outcome againstCache(const Evidence& seen, const FedSequence& sequence) {
    const StepRecord& previous = *sequence.lastStep;
    const Entry& first = sequence.at(0);
    // A prompt may well repeat itself.
    if (refeedsAll(seen, sequence) && !feedsNextChunk(seen, sequence)) {
        return sequence.fed == 1 && first.id == kNoToken ? embeddingAgain(seen, sequence, first)
                                                         : allAgain(seen, sequence);
    }
    const int64_t chosen = previous.chosenFor(*sequence.before);
    const bool stopped = !previous.rowRecords.empty() && !previous.rowRecords[sequence.before->row].stop.empty();
    if (chosen != kNoToken && !stopped && sequence.request == sequence.before->request && first.isContent()) {
        if (first.id == chosen) return {};
        if (first.id != kNoToken) return unexpectedInput(seen, sequence, first, "the last sampled token");
        const Entries held = Entries(sequence.held->entries).first(sequence.past - sequence.held->first);
        const auto twin =
            std::ranges::find_if(held, [&](const Entry& e) { return !e.followsChoice && e.sameAs(first); });
        if (twin != held.end()) return embeddingAgain(seen, sequence, *twin);
        return unchecked("the model is fed embeddings that do not match any of its tokens");
    }
    const int64_t best = likeliest(sequence);
    if (best == kNoToken || first.id == best || sequence.at(sequence.fed - 1).id != best) return {};
    if (!overlaps(*sequence.held, sequence) || !overlaps(*sequence.held, *sequence.before)) return {};
    if (feedsNextChunk(seen, sequence)) return {};
    return Observation{
        .facts = fmt::format(
            "Step {} fed the last {}{} again before the new token, but the KV cache already holds that input.",
            previous.step, countOf(sequence.before->fed - 1, "position"), seen.of(sequence)),
        .cause = "The loop slices its ids too early.",
        .fix = "Feed only the last sampled token.",
        .row = sequence.row,
        .since = previous.step};
}

Outcome judgeInputContinuity(const Evidence& seen) {
    if (Outcome outcome = misread(seen, Misread::Kind::PrefixHit)) return outcome;
    Outcome outcome = gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        if (sequence.guessed) return unchecked("the trace does not show what some steps continue from");
        if (sequence.held->first == sequence.past && sequence.past > prefixLength(seen, sequence))
            return unchecked("a cache was filled before the recording saw it");
        if (seen.ledger.knowsInput()) return againstInput(seen, sequence);
        Outcome fed = sequence.goesOn() ? againstCache(seen, sequence) : Outcome();
        if (foundError(fed)) return fed;
        Outcome asked = againstPrompt(seen, sequence);
        if (!foundError(asked) && !hasLayerTaking(seen.model, kRecurrent))
            asked = graver(std::move(asked), againstLoop(seen, sequence));
        for (const auto judge : {keepsRejected, leavesBeamsCache, choosesElsewhere}) {
            if (!foundError(asked)) asked = graver(std::move(asked), judge(seen, sequence));
        }
        return graver(std::move(asked), std::move(fed));
    });
    return outcome || !seen.ledger.pool().hasUnseenKeys()
               ? outcome
               : unchecked("some KV cache blocks were filled outside the recorded steps");
}

}  // namespace

Rule inputContinuity() {
    return {.name = "input-continuity",
            .holdsWhen = "each step feeds exactly the tokens that are not yet in the KV cache",
            .view = RuleView::Cache,
            .causes = {"attachment-delivery"},
            .check = judgeInputContinuity,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
