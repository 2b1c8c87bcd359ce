#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeCacheOverflow(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const int64_t needed = step.past + step.fed;
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (!shard.kv || !shard.kv->capacity || needed <= *shard.kv->capacity) continue;
            const int64_t capacity = *shard.kv->capacity;
            return Observation{
                .facts = fmt::format("Step {} needs {}, but the static cache of layer {} has {}. It was probably "
                                     "sized without the embedding rows, the padding or the new tokens. Make it "
                                     "longer, or stop sooner.",
                                     step.step, countOf(needed, "slot"), layer.layer, capacity),
                .layer = layer.layer,
                .marks = {{.slot = std::max(capacity, step.past),
                           .expected = "at most " + countOf(capacity, "slot"),
                           .seen = std::to_string(needed)}}};
        }
    }
    const auto& context = seen.model.context;
    if (!context || seen.model.positions == "none" || step.positions.values.empty()) return {};
    const int64_t furthest = std::ranges::max(step.positions.values);
    if (furthest < *context) return {};
    return Observation{
        .facts = fmt::format(
            "Step {} reaches position {}, which lies beyond the model's context of {}. {} Shorten the input, or "
            "stop sooner.",
            step.step, furthest, countOf(*context, "position"),
            seen.model.positions == "learned" ? "It has no embedding for that position."
                                              : "It was not trained that far, and will degrade."),
        .marks = {{.slot = needed - 1,
                   .expected = fmt::format("a position below {}", *context),
                   .seen = std::to_string(furthest)}}};
}

}  // namespace

Rule cacheOverflow() {
    return {.name = "cache-overflow",
            .holdsWhen = "the step fits the cache and the model's context",
            .view = RuleView::Cache,
            .causes = {"input-continuity", "position-count", "input-mutated"},
            .check = judgeCacheOverflow,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
