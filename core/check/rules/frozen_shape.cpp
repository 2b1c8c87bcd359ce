#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeFrozenShape(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const StepRecord* before = seen.ledger.recent(0);
    // Then the wrong length was counted afresh, and position-count says from what.
    const bool miscounted = !step.slots.empty() && std::ssize(step.slots) != step.fed;
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            const int64_t length = shard.state                                       ? shard.state->length
                                   : shard.kv && shard.kv->keyProjection.size() == 4 ? shard.kv->keyProjection[1]
                                                                                     : step.fed;
            const bool isEarlier = before != nullptr && length == before->fed;
            if (length == step.fed || miscounted || (length != 1 && !isEarlier)) continue;
            return Observation{
                .facts = fmt::format("Step {} fed {}, but layer {} was set up for {}, which is the length of {}.",
                                     step.step, countOf(step.fed, "position"), layer.layer, length,
                                     isEarlier ? fmt::format("step {}", before->step) : "a decode warm-up"),
                .fix = "Take the length from each step's input, not a cached object, traced graph or captured kernel.",
                .layer = layer.layer,
                .marks = {{.expected = fmt::format("length {}", step.fed), .seen = std::to_string(length)}}};
        }
    }
    return {};
}

}  // namespace

Rule frozenShape() {
    return {.name = "frozen-shape",
            .holdsWhen = "a step does not reuse the length of the previous step or of a decode warm-up",
            .view = RuleView::State,
            .causes = {"position-count"},
            .check = judgeFrozenShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
