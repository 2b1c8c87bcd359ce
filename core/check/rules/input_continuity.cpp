#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

using Entries = std::span<const Entry>;

/// Below this length, a stretch of a prompt can well repeat the one before it.
constexpr int64_t kTooLongForChance = 4;

bool same(Entries a, Entries b) {
    return std::ranges::equal(a, b, [](const Entry& x, const Entry& y) { return x.sameAs(y); });
}

Observation observe(const Evidence& seen, int64_t row, const std::string& what, std::string expected, std::string fed) {
    return {.message = fmt::format("Step {} fed {}", seen.step.step, what),
            .row = row,
            .marks = {{.row = row, .slot = seen.step.past, .expected = std::move(expected), .seen = std::move(fed)}}};
}

Observation embeddingAgain(const Evidence& seen, int64_t row, const Entry& entry) {
    return observe(seen, row,
                   fmt::format("{}{} again, but the cache already holds it. The loop probably takes 'one position, one "
                               "row' for prefill. Feed only the last sampled token.",
                               entry.describe(), seen.ofRow(row)),
                   "the last sampled token", entry.describe());
}

Observation allAgain(const Evidence& seen, int64_t row) {
    const StepRecord& step = seen.step;
    Observation observation = observe(
        seen, row,
        fmt::format("the sequence{} from its start, but the cache already holds the first {} of it. The loop probably "
                    "passes all of its ids along with a filled cache. Feed only ids[:, {}:]. If the prompt is fed "
                    "twice on purpose, allow this rule.",
                    seen.ofRow(row), countOf(step.past, "position"), step.past),
        countOf(std::max<int64_t>(step.fed - step.past, 0), "new position"), countOf(step.fed, "position"));
    observation.marks[0].slots = {{step.past, std::max(step.fed, step.past)}};
    return observation;
}

Observation notWhatWasDue(const Evidence& seen, int64_t row, const Entry& fed, const char* due) {
    return observe(seen, row,
                   fmt::format("{}{} where {} was due. The loop probably slices its input at the wrong place, or reads "
                               "a stale buffer. Feed what follows the cache's {}.",
                               fed.id == kNoToken ? fed.describe() : "another token", seen.ofRow(row), due,
                               countOf(seen.step.past, "position")),
                   due, fed.describe());
}

/// The trace says what the loop was given, so there is nothing to infer.
Outcome againstSequence(const Evidence& seen, int64_t row) {
    std::vector<Entry> fed;
    std::ranges::copy_if(Entries(seen.row(row).entries).last(seen.step.fed), std::back_inserter(fed),
                         &Entry::isContent);
    const Entries sequence = seen.ledger.sequence(row);
    const Entries taken = sequence.first(seen.ledger.taken(row));
    const Entries due = sequence.subspan(taken.size());
    if (fed.size() <= due.size() && same(fed, due.first(fed.size()))) {
        if (seen.step.chosen[row] == kNoToken || fed.size() == due.size()) return {};
        return observe(seen, row,
                       fmt::format("{}{} and chose a token, but {} were waiting. The rest never reached the model. "
                                   "Feed all that the cache has not seen before choosing.",
                                   countOf(std::ssize(fed), "position"), seen.ofRow(row), due.size()),
                       countOf(std::ssize(due), "position"), countOf(std::ssize(fed), "position"));
    }
    if (fed.size() == 1 && fed[0].id == kNoToken && !taken.empty() && fed[0].sameAs(taken[0])) {
        return embeddingAgain(seen, row, fed[0]);
    }
    if (!taken.empty() && fed.size() >= taken.size() && same(taken, Entries(fed).first(taken.size()))) {
        return allAgain(seen, row);
    }
    const bool choiceDue = !due.empty() && due[0].origin == Origin::Generated;
    return notWhatWasDue(seen, row, fed[0], choiceDue ? "the last sampled token" : "the next part of the input");
}

int64_t likeliest(const StepRecord& step, int64_t row) {
    if (step.chosen[row] != kNoToken || step.rowRecords.empty()) return step.chosen[row];
    return step.rowRecords[row].top.ids.empty() ? kNoToken : step.rowRecords[row].top.ids[0];
}

bool refeedsAll(const Evidence& seen, const StepRecord& previous, int64_t row) {
    const StepRecord& step = seen.step;
    const Entries entries = seen.row(row).entries;
    if (seen.row(row).first != 0 || step.fed < step.past || seen.fed(row, 0).origin == Origin::Generated) return false;
    const Entries held = entries.first(step.past);
    if (std::ranges::none_of(held, &Entry::isContent) || !same(held, entries.subspan(step.past, step.past)))
        return false;
    const bool isNextChunk = !step.rowRecords.empty() && !previous.rowRecords.empty() && !previous.choseAny() &&
                             !step.rowRecords[0].request.empty() &&
                             step.rowRecords[0].request == previous.rowRecords[0].request;
    if (isNextChunk && step.fed == step.past) return false;
    const bool thenTheLikeliest =
        step.fed > step.past && seen.fed(row, step.past).id == likeliest(previous, step.parentOf(row));
    const bool varies = std::ranges::any_of(held, [&](const Entry& entry) { return !entry.sameAs(held[0]); });
    return thenTheLikeliest || held[0].id == kNoToken || (step.past >= kTooLongForChance && varies);
}

/// Whether all but the last of what a step fed repeats the end of the cache.
bool overlaps(const HeldRow& held, const StepOutline& step) {
    const int64_t count = step.fed - 1;
    if (count < 1 || !held.knows(step.past - count)) return false;
    const Entries around = Entries(held.entries).subspan(step.past - count - held.first, 2 * count);
    return around[0].isContent() && same(around.first(count), around.last(count));
}

/// A recording: only what the loop chose, and what the cache holds, can tell.
Outcome againstCache(const Evidence& seen, const StepRecord& previous, int64_t row) {
    const StepRecord& step = seen.step;
    const Entry& first = seen.fed(row, 0);
    if (refeedsAll(seen, previous, row)) {
        return step.fed == 1 && first.id == kNoToken ? embeddingAgain(seen, row, first) : allAgain(seen, row);
    }
    const int64_t parent = step.parentOf(row);
    const int64_t chosen = previous.chosen[parent];
    const bool stopped = !previous.rowRecords.empty() && !previous.rowRecords[parent].stop.empty();
    if (chosen != kNoToken && !stopped && first.isContent()) {
        if (first.id == chosen) return {};
        if (first.id != kNoToken) return notWhatWasDue(seen, row, first, "the last sampled token");
        const Entries held = Entries(seen.row(row).entries).first(step.past - seen.row(row).first);
        const auto twin =
            std::ranges::find_if(held, [&](const Entry& e) { return !e.followsChoice && e.sameAs(first); });
        if (twin != held.end()) return embeddingAgain(seen, row, *twin);
        return unchecked("the model is fed embeddings that are not those of its tokens");
    }
    const int64_t best = likeliest(previous, parent);
    if (best == kNoToken || first.id == best || seen.fed(row, step.fed - 1).id != best) return {};
    if (!overlaps(seen.row(row), step) || !overlaps(seen.row(row), previous)) return {};
    return Observation{
        .message = fmt::format("Step {} fed the last {}{} again before the new token, though the cache already holds "
                               "that. The loop probably slices its ids too early. Feed only the last sampled token.",
                               previous.step, countOf(previous.fed - 1, "position"), seen.ofRow(row)),
        .row = row,
        .since = previous.step};
}

}  // namespace

Outcome inputContinuity(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const StepRecord* previous = seen.ledger.previous();
    if (step.past > 0 && previous == nullptr) return unchecked("a cache was filled before the trace saw it");
    Outcome doubt;
    for (int64_t row = 0; row < step.rows; ++row) {
        const bool goesOn =
            previous != nullptr && previous->past + previous->fed == step.past && step.parentOf(row) < previous->rows;
        Outcome outcome = seen.ledger.knowsSequence() ? againstSequence(seen, row)
                          : goesOn                    ? againstCache(seen, *previous, row)
                                                      : Outcome();
        if (outcome && !outcome->isUnchecked) return outcome;
        if (outcome) doubt = outcome;
    }
    return doubt;
}

}  // namespace genscope::rules
