#include <algorithm>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Observation misplaced(const StepRecord& step, const InputRecord& input, const std::string& device,
                      std::optional<int64_t> layer) {
    const bool isNested = input.path.find_first_of(".[") != std::string::npos;
    return {.facts = fmt::format("At step {}, {} is on {}, but {} needs it on {}.", step.step, input.path, input.device,
                                 layer ? fmt::format("layer {}", *layer) : "the embedding", device),
            .cause = isNested ? "The tensor is inside a container, and probably only top-level inputs are moved." : "",
            .fix = isNested ? "Move nested tensors too." : "Create the tensor on that device, or move it there.",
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
                observation.facts += " The layer still ran, so it either ignored the tensor or copied it.";
                if (!tolerated) tolerated = observation;
            }
        }
    }
    return tolerated ? tolerated : beforeTheLayers(seen);
}

}  // namespace

Rule deviceMismatch() {
    return {.name = "device-mismatch",
            .holdsWhen = "every tensor that reaches a layer is on that layer's device",
            .view = RuleView::Placement,
            .check = judgeDeviceMismatch,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
