#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// Then it is not the layer that broadcast. ProphetNet's are handed several streams of queries for each position.
bool wasHandedAsMany(const StepRecord& step, const LayerRecord& layer) {
    return !layer.shards.empty() && !layer.shards[0].inputs.empty() &&
           step.inputs[layer.shards[0].inputs[0]].shape == layer.outputShape;
}

Outcome judgeLayerShape(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const Shape due{step.rows, step.fed, seen.model.width};
    // A layer may drop or pool positions on purpose. It gains some only by broadcasting.
    const auto grown = std::ranges::find_if(step.layers, [&](const LayerRecord& layer) {
        const Shape& shape = layer.outputShape;
        return shape.size() == 3 && shape[2] == due[2] && shape[0] >= due[0] && shape[1] >= due[1] &&
               (step.fed == 1 || step.rows == 1) && !wasHandedAsMany(step, layer);
    });
    if (grown == step.layers.end()) return {};
    const Shape& shape = grown->outputShape;
    Cause why{.fix = "Look for a broadcast against a tensor that was not sliced to this step."};
    if (shape[1] == step.rows && step.fed == 1) {
        why = {"A [rows, width] tensor was broadcast against a [rows, 1, width] tensor, which mixes the batch's rows.",
               "Add the missing position axis."};
    }
    for (const int64_t index : grown->shards.empty() ? Shape() : grown->shards[0].inputs) {
        const InputRecord& input = step.inputs[index];
        if (input.shape.size() < 2 || input.shape[1] != shape[1] || shape[1] == step.fed) continue;
        why = {fmt::format("The hidden states were broadcast against {}, which has shape {}.", input.path,
                           formatShape(input.shape)),
               fmt::format("Slice that tensor to the {} fed.", countOf(step.fed, "position"))};
        break;
    }
    return withCause(why, {.facts = fmt::format("At step {}, layer {} was fed shape {}, but returned shape {}.",
                                                step.step, grown->layer, formatShape(due), formatShape(shape)),
                           .layer = grown->layer,
                           .marks = {{.expected = formatShape(due), .seen = formatShape(shape)}},
                           .isSuspicion = true});
}

}  // namespace

Rule layerShape() {
    return {.name = "layer-shape",
            .holdsWhen = "a layer returns one vector for each position fed",
            .view = RuleView::Inputs,
            .causes = {"position-count", "mask-shape"},
            .check = judgeLayerShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
