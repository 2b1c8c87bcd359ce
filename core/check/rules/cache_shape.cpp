#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeCacheShape(const Evidence& seen) {
    for (const LayerRecord& layer : seen.step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (!shard.kv || shard.kv->shape.size() != 4 || shard.kv->keyProjection.size() != 4) continue;
            const Shape& held = shard.kv->shape;
            const Shape& keys = shard.kv->keyProjection;
            const Shape due{keys[0], keys[2], held[2], keys[3]};
            if (held == due) continue;
            const bool isOtherBatch = held[0] != due[0];
            return Observation{
                .facts = fmt::format("At step {}, the KV cache of layer {} on {} has shape {}, expected {}, because "
                                     "k_proj produces {} of size {} on that shard.",
                                     seen.step.step, layer.layer, shard.device, formatShape(held), formatShape(due),
                                     countOf(keys[2], "head"), keys[3]),
                .cause = isOtherBatch       ? "The cache was allocated for another batch size."
                         : held[1] < due[1] ? "The cache was probably allocated early, with the KV heads divided by "
                                              "the device count, but this plan does not shard k_proj's output."
                                            : "",
                .fix = isOtherBatch ? "Create a new cache, or expand it with the batch."
                                    : "Take the cache's shape from the first keys that reach it, not from the config.",
                .layer = layer.layer,
                .marks = {{.expected = formatShape(due), .seen = formatShape(held)}}};
        }
        if (!layer.outputShape.empty()) break;  // the next ones are not fed what the step was
    }
    return {};
}

}  // namespace

Rule cacheShape() {
    return {.name = "cache-shape",
            .holdsWhen = "each shard of the KV cache has the head count and head size that its projection produces",
            .view = RuleView::Placement,
            .check = judgeCacheShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
