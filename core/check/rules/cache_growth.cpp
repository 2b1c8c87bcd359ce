#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// Whether `step` feeds, from an empty cache, just one token that `before` found likely.
bool continuesAlone(const StepRecord& step, const StepRecord& before) {
    if (step.fed != 1 || step.rows != before.rows || before.rowRecords.empty()) return false;
    return std::ranges::all_of(step.sequences, [&](const SequenceRecord& sequence) {
        const auto& likely = before.rowRecords[sequence.row].top.ids;
        return sequence.past == 0 && !sequence.guessed && std::ranges::count(likely, step.idAt(sequence.row, 0)) > 0;
    });
}

Observation lost(const StepRecord& step, const StepRecord& before, const char* sign) {
    const int64_t held = endOf(before.sequences[0]);
    const bool isEmptied = step.cache && step.cache == before.cache;
    return {.facts = fmt::format("Step {} started from an empty KV cache, although {} step {}, which left {}.",
                                 step.step, sign, before.step, countOf(held, "position")),
            .cause = isEmptied ? "It is the same cache, but all its entries have been removed."
                               : "The cache was never set up, or was not passed on from that step.",
            .fix = isEmptied ? "Check what resets, evicts or compresses it, and keep at least one entry."
                             : "Keep one cache for the whole sequence.",
            .marks = {{.slots = {{held, held + step.fed}}, .expected = fmt::format("slot {}", held), .seen = "slot 0"}},
            .since = step.step};
}

Outcome cacheWasLost(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const StepRecord* before = seen.ledger.recent(0);
    const FedSequence& first = seen.sequences()[0];
    if (first.past != 0 || first.guessed || before == nullptr || seen.ledger.knowsInput()) return {};
    const auto last = before->positionAt(0, before->fed - 1);
    if (last && seen.fed(0, 0).isContent() && seen.fed(0, 0).position == *last + 1) {
        return lost(step, *before, "its position ids continue from");
    }
    if (!continuesAlone(step, *before)) return {};
    const bool sameRequest = first.request == before->sequences[0].request;
    if (before->chosen[0] == step.idAt(0, 0) && before->rowRecords[0].stop.empty() && sameRequest) {
        return lost(step, *before, "it feeds only the token chosen at");
    }
    // A caller may well ask anew with one token. Where no call shows that, once could still be a new request.
    if (first.asked != nullptr && !sameRequest) return {};
    const StepRecord* earlier = seen.ledger.recent(1);
    if (earlier == nullptr || !continuesAlone(*before, *earlier)) return {};
    return lost(*before, *earlier, "it feeds only a token predicted by");
}

/// Going back is right after a rejected draft. Then what is fed was predicted where the step goes back to, and not by
/// the very position that it replaces.
Outcome overwrote(const Evidence& seen, const FedSequence& sequence) {
    constexpr float kLikelyEnough = 0.05F;
    const StepRecord& step = seen.step;
    if (!sequence.overwrites || !sequence.dropped || !sequence.dropped->isContent() || sequence.fed != 1) return {};
    if (sequence.lastStep == nullptr || sequence.lastStep->step + 1 != step.step) return {};
    const RowRecord* outcome = sequence.lastStep->outcomeOf(*sequence.before);
    const int64_t id = sequence.at(0).id;
    if (outcome == nullptr || id == sequence.dropped->id) return {};
    const auto rank = std::ranges::find(outcome->top.ids, id) - outcome->top.ids.begin();
    if (rank == std::ssize(outcome->top.ids) || (rank > 0 && outcome->top.probabilities[rank] < kLikelyEnough))
        return {};
    const int64_t due = endOf(*sequence.before);
    const int64_t expected =
        sequence.held->knows(sequence.past - 1) ? sequence.held->at(sequence.past - 1).likeliest : kNoToken;
    if (expected == id || (expected == kNoToken && due > sequence.past + 1 && rank > 0)) return {};
    const bool isSure = rank == 0 && due == sequence.past + 1;
    const bool isStuck = sequence.before->fed == 1 && sequence.before->past == sequence.past;
    return Observation{
        .facts = fmt::format("Step {} overwrote slot {}{} of the KV cache, expected slot {}. Its input is a token that "
                             "step {} predicted, and it replaces the last {} that produced that token.",
                             step.step, sequence.past, seen.of(sequence), due, sequence.lastStep->step,
                             due == sequence.past + 1 ? "position" : countOf(due - sequence.past, "position")),
        .cause = isStuck ? "The loop probably never advances its write position." : "The write position is too low.",
        .fix = fmt::format("{}{}", isStuck ? "Add 1 to it after each step." : "Pass the number of tokens fed so far.",
                           isSure ? "" : " If the loop rewinds on purpose, ignore this warning."),
        .row = sequence.row,
        .marks = {{.row = sequence.row,
                   .slot = sequence.past,
                   .slots = {{due, due + 1}},
                   .expected = fmt::format("slot {}", due),
                   .seen = fmt::format("slot {}", sequence.past)}},
        .isWarning = !isSure};
}

Outcome grewWrongly(const StepRecord& step, int64_t layer, const KvRecord& kv) {
    const Runs due{{step.past, step.past + step.fed}};
    std::string problem;
    const char* fix = "";
    if (kv.lengthBefore != step.past) {
        problem = fmt::format("held {} before the step, but the other layers held {}",
                              countOf(kv.lengthBefore, "position"), step.past);
        fix = "Keep all layers at the same length, also when you crop the cache or a call stops half-way.";
    } else if (kv.lengthAfter - kv.lengthBefore != step.fed) {
        problem = fmt::format("grew by {}, but the step fed {}", kv.lengthAfter - kv.lengthBefore,
                              countOf(step.fed, "position"));
        fix = "Check that no two layers share an index into the cache, and that this one does not write to a copy.";
    } else if (kv.kind == "static" && !kv.written.empty() && kv.written != due) {
        problem = fmt::format("was written at {}, expected {}", describeSlots(kv.written), describeSlots(due));
        fix = "Count the cache positions from the cache length at each step, so that they are never stale.";
    }
    if (problem.empty()) return {};
    return Observation{.facts = fmt::format("At step {}, the KV cache of layer {} {}.", step.step, layer, problem),
                       .fix = fix,
                       .layer = layer,
                       .marks = {{.slots = due,
                                  .expected = fmt::format("length {}", step.past + step.fed),
                                  .seen = std::to_string(kv.lengthAfter)}}};
}

Outcome anyGrewWrongly(const Evidence& seen) {
    for (const LayerRecord& layer : seen.step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (!shard.kv || shard.kv->kind == "none" || seen.failedIn(layer.layer)) continue;
            if (Outcome outcome = grewWrongly(seen.step, layer.layer, *shard.kv)) return outcome;
        }
        if (!layer.outputShape.empty()) break;  // the next ones are not fed what the step was
    }
    return {};
}

Outcome judgeCacheGrowth(const Evidence& seen) {
    Outcome overwritten = gravestAmong(seen, [&](const FedSequence& each) { return overwrote(seen, each); });
    return graver(graver(cacheWasLost(seen), std::move(overwritten)), anyGrewWrongly(seen));
}

}  // namespace

Rule cacheGrowth() {
    return {.name = "cache-growth",
            .holdsWhen = "each layer's KV cache carries over from the previous step and grows by the tokens fed",
            .view = RuleView::Cache,
            .causes = {"input-continuity", "position-count"},
            .check = judgeCacheGrowth,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
