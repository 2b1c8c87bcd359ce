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
    const auto observe = [&](const std::string& problem, std::string expected, std::string found) {
        return Observation{.facts = fmt::format("At step {}, layer {} started from {}.", step.step, layer, problem),
                           .layer = layer,
                           .row = row,
                           .marks = {{.row = row, .expected = std::move(expected), .seen = std::move(found)}}};
    };
    if (sequence.past == 0) {
        if (state.dropped && countsFromZeroUnasked(sequence)) {
            Observation observation = observe(
                "zero, though generate was given a state. A state has no length, so generate counts from 0, and "
                "the model takes that for a new sequence. To go on from the state, call the model itself with "
                "a cache_position above 0. If the cache is only reused for its memory, ignore this",
                "the state that was given", "zero");
            observation.isWarning = true;
            return observation;
        }
        if (before == Digest{}) return {};
        return observe(fmt::format("a used state{}, though the sequence is new. It is probably left from another "
                                   "request. Zero it, or make a new cache",
                                   seen.ofRow(row)),
                       "a start from zero", "a used state");
    }
    if (left == nullptr || sequence.before->row >= std::ssize(left->after)) {
        return unchecked("a state was made before the trace saw it");
    }
    const StepRecord& previous = *sequence.lastStep;
    const bool isRebuilt = state.rebuilt.size() == state.before.size();
    const bool survived = before == (isRebuilt ? state.rebuilt[row] : left->after[sequence.before->row]);
    if (const int64_t cropped = endOf(*sequence.before) - sequence.past; cropped > 0) {
        const History& held = *sequence.held;
        const Digest then = held.knows(sequence.past - 1) ? held.at(sequence.past - 1).state : Digest{};
        if (then != Digest{} && then == totalState(step, row, &StateRecord::before)) return {};
        if (!survived) return unchecked("a state was rolled back to a point that the trace did not see");
        return observe(fmt::format("a state{} that still holds the {} cropped from the cache. A recurrent state cannot "
                                   "be cropped. Keep a copy from before the draft, and replay what was accepted",
                                   seen.ofRow(row), countOf(cropped, "position")),
                       "an earlier state", "the latest one");
    }
    if (survived) return {};
    const std::string expected = fmt::format("the state of step {}", previous.step);
    if (before == Digest{}) {
        return observe(
            fmt::format("zero, and not from the state{} that step {} left, so it has forgotten {}. {}", seen.ofRow(row),
                        previous.step, countOf(sequence.past, "position"),
                        step.fed > 1
                            ? "The code probably takes a step of several tokens for the start of a sequence. "
                              "Pass the cached state to the scan as its initial one"
                            : "The state was probably reset or made anew. Hand each step the one that the last left"),
            expected, "zero");
    }
    return observe(
        fmt::format("another state{} than the one in which step {} left it. {}", seen.ofRow(row), previous.step,
                    step.rows > 1 ? "The rows were probably reordered without it. Move the state with its row"
                                  : "Something wrote to it between the steps, probably another call on the same "
                                    "cache. Give each sequence a state of its own"),
        expected, "another");
}

Outcome judgePaged(const Evidence& seen) {
    if (Outcome outcome = misread(seen, Misread::Kind::State)) return outcome;
    if (!hasLayerTaking(seen.model, kRecurrent)) return {};
    if (seen.step.pool->states.empty()) return unchecked("a state could not be read");
    return seen.ledger.pool().hasUnseenState() ? unchecked("a state was stored where the trace did not see it")
                                               : Outcome();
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
                    gravest = graver(std::move(gravest), unchecked("a state could not be read"));
                continue;
            }
            Outcome outcome = gravestAmong(seen, [&](const FedSequence& sequence) {
                if (sequence.fed != seen.step.fed) return unchecked("a row with one state holds several sequences");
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
            .holdsWhen = "a recurrent layer starts a step from the state in which it ended the last",
            .view = RuleView::State,
            .causes = {"cache-growth"},
            .check = judgeStateContinuity,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
