#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/misreads.h"
#include "core/check/prompt_match.h"

namespace genscope::rules {
namespace {

const StateRecord* stateIn(const StepRecord* step, int64_t layer, size_t shard) {
    const LayerRecord* found = step == nullptr ? nullptr : step->findLayer(layer);
    if (found == nullptr || shard >= found->shards.size() || !found->shards[shard].state) return nullptr;
    return &*found->shards[shard].state;
}

/// A caller who gives position 0 means to start anew.
bool countsFromZeroUnasked(const FedSequence& sequence) {
    const Request* request = sequence.asked;
    return request != nullptr && !request->inferred &&
           std::ranges::count(request->attachments, input::kSlots, &RequestAttachment::name) == 0;
}

Outcome judge(const Evidence& seen, int64_t layer, const StateRecord& state, const StateRecord* left,
              const FedSequence& sequence) {
    const StepRecord& step = seen.step;
    const int64_t row = sequence.row;
    const Digest before = state.before[row];
    const auto observe = [&](const std::string& problem, const Cause& why, std::string expected, std::string found) {
        const std::string facts = fmt::format("At step {}, layer {} started from {}.", step.step, layer, problem);
        const Mark mark{.row = row, .expected = std::move(expected), .seen = std::move(found)};
        return withCause(why, {.facts = facts, .layer = layer, .row = row, .marks = {mark}});
    };
    if (sequence.past == 0) {
        if (state.dropped && countsFromZeroUnasked(sequence)) {
            Observation observation =
                observe("a zero state, although generate was given a filled one",
                        {"A recurrent state has no length, so generate counts from 0, and the model treats that as a "
                         "new sequence.",
                         "To continue from the state, call the model directly with a cache_position above 0. If you "
                         "reuse the cache only for its memory, ignore this warning."},
                        "the state that was given", "zero");
            observation.isWarning = true;
            return observation;
        }
        if (before == Digest{}) return {};
        return observe(
            fmt::format("a used state{}, although the sequence is new", seen.ofRow(row)),
            {"The state is probably left over from another request.", "Zero the state, or create a new cache."},
            "a start from zero", "a used state");
    }
    if (left == nullptr || sequence.before->row >= std::ssize(left->after)) {
        return unchecked("a recurrent state was created before the recording saw it");
    }
    const StepRecord& previous = *sequence.lastStep;
    const bool isRebuilt = state.rebuilt.size() == state.before.size();
    const bool survived = before == (isRebuilt ? state.rebuilt[row] : left->after[sequence.before->row]);
    if (const int64_t cropped = endOf(*sequence.before) - sequence.past; cropped > 0) {
        const History& held = *sequence.held;
        const Digest then = held.knows(sequence.past - 1) ? held.at(sequence.past - 1).state : Digest{};
        if (then != Digest{} && then == totalState(step, row, &StateRecord::before)) return {};
        // A cache may crop the convolution's window, and leave the state itself.
        const bool isKept = row < std::ssize(state.recurrentBefore) &&
                            sequence.before->row < std::ssize(left->recurrentAfter) &&
                            state.recurrentBefore[row] == left->recurrentAfter[sequence.before->row];
        if (!survived && !isKept)
            return unchecked("a recurrent state was rolled back to a point that was not recorded");
        return observe(
            fmt::format("a state{} that still holds the {} cropped from the cache", seen.ofRow(row),
                        countOf(cropped, "position")),
            {"A recurrent state cannot be cropped.", "Save a copy before the draft, and replay the accepted tokens."},
            "an earlier state", "the latest one");
    }
    if (survived) return {};
    const std::string expected = fmt::format("the state of step {}", previous.step);
    if (before == Digest{}) {
        return observe(
            fmt::format("zero instead of the state{} that step {} left, so it has forgotten {}", seen.ofRow(row),
                        previous.step, countOf(sequence.past, "position")),
            step.fed > 1
                ? Cause{"The code probably mistakes a step of several tokens for the start of a sequence.",
                        "Pass the cached state to the scan as its initial state."}
                : Cause{"The state was reset or recreated.", "Give each step the state that the previous step left."},
            expected, "zero");
    }
    return observe(fmt::format("a different state{} from the one that step {} left", seen.ofRow(row), previous.step),
                   {.fix = step.rows > 1 ? "When the rows are reordered, move each state with its row."
                                         : "Give each sequence its own state, so that no other call on the same cache "
                                           "writes to it between steps."},
                   expected, "another");
}

Outcome judgePaged(const Evidence& seen) {
    if (Outcome outcome = misread(seen, Misread::Kind::State)) return outcome;
    if (!hasLayerTaking(seen.model, kRecurrent)) return {};
    if (seen.step.pool->states.empty()) return unchecked("a recurrent state could not be read");
    return seen.ledger.pool().hasUnseenState() ? unchecked("a state was stored outside the recorded steps") : Outcome();
}

Outcome judgeStateContinuity(const Evidence& seen) {
    if (seen.step.pool) return judgePaged(seen);
    if (hasLayerTaking(seen.model, kRecurrent)) {
        if (Outcome outcome = gravestAmong(seen, [&](const FedSequence& each) { return againstLoop(seen, each); }))
            return outcome;
    }
    Outcome gravest;
    for (const LayerRecord& layer : seen.step.layers) {
        for (size_t shard = 0; shard < layer.shards.size(); ++shard) {
            const auto& state = layer.shards[shard].state;
            if (!state || std::ssize(state->before) != seen.step.rows) {
                const bool recurs = seen.model.layers[layer.layer].mask == kRecurrent;
                if (recurs && seen.step.cache && !seen.step.failed)
                    gravest = graver(std::move(gravest), unchecked("a recurrent state could not be read"));
                continue;
            }
            Outcome outcome = gravestAmong(seen, [&](const FedSequence& sequence) {
                if (sequence.fed != seen.step.fed) return unchecked("several sequences share one row and its state");
                return judge(seen, layer.layer, *state, stateIn(sequence.lastStep, layer.layer, shard), sequence);
            });
            if (foundError(outcome)) return outcome;
            gravest = graver(std::move(gravest), std::move(outcome));
        }
    }
    return gravest;
}

}  // namespace

Rule stateContinuity() {
    return {.name = "state-continuity",
            .holdsWhen = "a recurrent layer starts each step from the state that its previous step left",
            .view = RuleView::State,
            .causes = {"cache-growth"},
            .check = judgeStateContinuity,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
