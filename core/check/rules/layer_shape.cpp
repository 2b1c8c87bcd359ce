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
    std::string cause = "It was probably broadcast against a tensor that is not cut to this step";
    if (shape[1] == step.rows && step.fed == 1) {
        cause =
            "A tensor of [rows, width] was broadcast against one of [rows, 1, width], so each row holds all the "
            "others. Give it the axis for the position";
    }
    for (const int64_t index : grown->shards.empty() ? Shape() : grown->shards[0].inputs) {
        const InputRecord& input = step.inputs[index];
        if (input.shape.size() < 2 || input.shape[1] != shape[1] || shape[1] == step.fed) continue;
        cause = fmt::format("It was broadcast against {}, of shape {}. Cut that to the {} fed", input.path,
                            formatShape(input.shape), countOf(step.fed, "position"));
        break;
    }
    return Observation{.facts = fmt::format("At step {}, layer {} was fed {} and returned {}. {}.", step.step,
                                            grown->layer, formatShape(due), formatShape(shape), cause),
                       .layer = grown->layer,
                       .marks = {{.expected = formatShape(due), .seen = formatShape(shape)}},
                       .isSuspicion = true};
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
