#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// Whether `step` feeds, from an empty cache, just one token that `before` found likely.
bool continuesAlone(const StepRecord& step, const StepRecord& before) {
    if (step.past != 0 || step.fed != 1 || step.rows != before.rows || before.rowRecords.empty()) return false;
    for (int64_t row = 0; row < step.rows; ++row) {
        if (std::ranges::count(before.rowRecords[row].top.ids, step.idAt(row, 0)) == 0) return false;
    }
    return true;
}

Observation lost(const StepRecord& step, const StepRecord& before, const char* sign) {
    const int64_t held = before.past + before.fed;
    return {
        .message = fmt::format("Step {} started from an empty cache, though {} step {}, which left {}. The cache was "
                               "probably not passed on. Hand each call the cache that the last one returned.",
                               step.step, sign, before.step, countOf(held, "position")),
        .marks = {{.slots = {{held, held + step.fed}}, .expected = fmt::format("slot {}", held), .seen = "slot 0"}},
        .since = step.step};
}

Outcome cacheWasLost(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const StepRecord* before = seen.ledger.recent(0);
    if (step.past != 0 || before == nullptr || before->fed == 0 || seen.ledger.knowsSequence()) return {};
    const auto last = before->positionAt(0, before->fed - 1);
    if (last && seen.fed(0, 0).isContent() && seen.fed(0, 0).position == *last + 1) {
        return lost(step, *before, "its positions go on from");
    }
    if (!continuesAlone(step, *before)) return {};
    const RowRecord& outcome = before->rowRecords[0];
    const bool sameRequest = !step.rowRecords.empty() && step.rowRecords[0].request == outcome.request;
    if (before->chosen[0] == step.idAt(0, 0) && outcome.stop.empty() && sameRequest) {
        return lost(step, *before, "it feeds only the token chosen at");
    }
    // Once could be a new request of one token.
    const StepRecord* earlier = seen.ledger.recent(1);
    if (earlier == nullptr || !continuesAlone(*before, *earlier)) return {};
    return lost(*before, *earlier, "it feeds only a token predicted by");
}

Outcome grewWrongly(const StepRecord& step, int64_t layer, const KvRecord& kv) {
    const Runs due{{step.past, step.past + step.fed}};
    std::string problem;
    if (kv.lengthBefore != step.past) {
        problem = fmt::format(
            "held {} before the step, where the others held {}. An earlier call probably stopped "
            "half-way, or cropped only some layers. Keep all the layers at one length",
            countOf(kv.lengthBefore, "position"), step.past);
    } else if (kv.lengthAfter - kv.lengthBefore != step.fed) {
        problem = fmt::format(
            "grew by {}, where {} were fed. Two layers probably share an index into the cache, or "
            "this one stores into a copy. Give each layer its own entry",
            kv.lengthAfter - kv.lengthBefore, step.fed);
    } else if (kv.kind == "static" && !kv.written.empty() && kv.written != due) {
        problem = fmt::format(
            "was written at slots {}, where {} were next. Its cache positions are probably stale. "
            "Count them on from the cache's length",
            formatRuns(kv.written), formatRuns(due));
    }
    if (problem.empty()) return {};
    return Observation{.message = fmt::format("At step {}, the cache of layer {} {}.", step.step, layer, problem),
                       .layer = layer,
                       .marks = {{.slots = due,
                                  .expected = fmt::format("length {}", step.past + step.fed),
                                  .seen = std::to_string(kv.lengthAfter)}}};
}

}  // namespace

Outcome cacheGrowth(const Evidence& seen) {
    if (Outcome outcome = cacheWasLost(seen)) return outcome;
    for (const LayerRecord& layer : seen.step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (!shard.kv || shard.kv->kind == "none" || seen.failedIn(layer.layer)) continue;
            if (Outcome outcome = grewWrongly(seen.step, layer.layer, *shard.kv)) return outcome;
        }
    }
    return {};
}

}  // namespace genscope::rules
