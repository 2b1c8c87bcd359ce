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
                .facts = fmt::format("Step {} needs {}, but the static KV cache of layer {} has only {}.", step.step,
                                     countOf(needed, "slot"), layer.layer, capacity),
                .fix = "Size the cache for the prompt, embedding rows, padding and new tokens, or stop sooner.",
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
        .facts = fmt::format("Step {} reaches position {}, which is beyond the model's context length of {}. {}",
                             step.step, furthest, *context,
                             seen.model.positions == "learned"
                                 ? "The model has no embedding for that position."
                                 : "The model was not trained that far, so its output will degrade."),
        .fix = "Shorten the input, or stop sooner.",
        .marks = {{.slot = needed - 1,
                   .expected = fmt::format("a position below {}", *context),
                   .seen = std::to_string(furthest)}}};
}

}  // namespace

Rule cacheOverflow() {
    return {.name = "cache-overflow",
            .holdsWhen = "the sequence fits in the KV cache and in the model's context length",
            .view = RuleView::Cache,
            .causes = {"input-continuity", "position-count", "input-mutated"},
            .check = judgeCacheOverflow,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
