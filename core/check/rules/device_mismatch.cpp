#include <algorithm>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Observation misplaced(const StepRecord& step, const InputRecord& input, const std::string& device,
                      std::optional<int64_t> layer) {
    const bool isNested = input.path.find_first_of(".[") != std::string::npos;
    return {.facts = fmt::format("At step {}, {} reached {} on {}, but that runs on {}. {}.", step.step, input.path,
                                 layer ? fmt::format("layer {}", *layer) : "the embedding", input.device, device,
                                 isNested ? "It sits inside a container, and the code that moves the inputs probably "
                                            "looks only at the top level. Move nested tensors too"
                                          : "It was probably made without a device. Move it to the layer's"),
            .layer = layer,
            .marks = {{.expected = device, .seen = input.device}}};
}

Outcome beforeTheLayers(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.failed || !step.layers.empty() || seen.model.embeddingWeights.empty()) return {};
    const std::string& device = seen.model.embeddingWeights.front().device;
    for (const InputRecord& input : step.inputs) {
        const bool isEmbedded = input.path == input::kIds || input.path == input::kEmbeddings ||
                                (input.path == input::kPositions && seen.model.positions == "learned");
        const bool arrived = std::ranges::any_of(
            step.inputs, [&](const InputRecord& copy) { return copy.path == input.path && copy.device == device; });
        if (isEmbedded && !arrived) return misplaced(step, input, device, std::nullopt);
    }
    return {};
}

Outcome judgeDeviceMismatch(const Evidence& seen) {
    Outcome tolerated;
    for (const LayerRecord& layer : seen.step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            for (const int64_t index : shard.inputs) {
                const InputRecord& input = seen.step.inputs[index];
                // A tensor with no axes goes with any device.
                if (input.device == shard.device || input.shape.empty()) continue;
                Observation observation = misplaced(seen.step, input, shard.device, layer.layer);
                if (seen.failedIn(layer.layer)) return observation;
                observation.isWarning = true;
                observation.fix += "The layer ran, so it either ignored the tensor or copied it.";
                if (!tolerated) tolerated = observation;
            }
        }
    }
    return tolerated ? tolerated : beforeTheLayers(seen);
}

}  // namespace

Rule deviceMismatch() {
    return {.name = "device-mismatch",
            .holdsWhen = "every tensor that reaches a layer is on its device",
            .view = RuleView::Placement,
            .check = judgeDeviceMismatch,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
