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
            const char* cause =
                held[0] != due[0] ? "It was probably made for another batch. Make it anew, or expand it with the rows"
                : held[1] < due[1]
                    ? "It was probably made early with the KV heads divided by the devices, but this plan does not "
                      "leave k_proj's output sharded. Take its shape from the first keys that reach it"
                    : "It was probably sized from the config, and not from this shard's projection. Take its shape "
                      "from the first keys that reach it";
            return Observation{
                .facts = fmt::format("At step {}, the cache of layer {} on {} is {}, but k_proj gives {} of width {} "
                                     "there, which need {}. {}.",
                                     seen.step.step, layer.layer, shard.device, formatShape(held),
                                     countOf(keys[2], "head"), keys[3], formatShape(due), cause),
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
            .holdsWhen = "each shard of the cache has the heads and width that its projection gives",
            .view = RuleView::Placement,
            .check = judgeCacheShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
