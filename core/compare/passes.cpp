#include "core/compare/passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/compare/settings.h"

namespace genscope {
namespace {

// A port may well use another form of an activation, or another epsilon. Less than three times this changes no text.
constexpr float kHarmless = 1e-3F;

std::span<const float> logitsAt(const PassFigures& pass, int64_t line) {
    if (pass.logits.values.empty()) return {};
    const auto logits = std::span(pass.logits.values).subspan(line * pass.logits.shape[1], pass.logits.shape[1]);
    const bool areProbabilities = std::ranges::all_of(logits, [](float each) { return each >= 0; }) &&
                                  std::reduce(logits.begin(), logits.end()) <= 1.001F;
    return std::isnan(logits[0]) || areProbabilities ? std::span<const float>() : logits;
}

/// Logits are the same if a constant is added to all, as a log-softmax does. So the first is moved to `first`.
Probes probesOf(const PassFigures& pass, int64_t line, std::span<const float> logits, float first) {
    Probes probes{pass.layers.empty() ? std::vector<Probe>() : partsIn(pass.summaries, line)};
    for (size_t index = 0; index < probes.layers.size(); ++index) probes.layers[index].layer = pass.layers[index];
    for (const float logit : logits) {
        probes.logits.ids.push_back(std::ssize(probes.logits.ids));
        probes.logits.logits.push_back(logit - logits[0] + first);
    }
    return probes;
}

/// A weight whose values are its own, and not those of the witness in another place or order.
bool isChanged(const WeightDifference& each) {
    using enum WeightDifference::Kind;
    return each.kind == Changed || each.kind == Extra || each.kind == Coarse || each.kind == Reshaped ||
           each.kind == Scaled;
}

std::optional<WeightDifference> weightBefore(const WeightComparison& weights, const PassFigures& ours,
                                             const ModelInfo& model, const Stage& stage) {
    for (const WeightDifference& each : weights.differences) {
        const auto own = std::ranges::find(ours.weights, each.name, &WeightPrint::name);
        const bool isEarly = !stage.isInLayer() || layerNumberIn(each.name).value_or(0) <= stage.layerInB;
        // A port may rightly fold a constant into a norm's weight, and only the operations can tell.
        if (isChanged(each) && isEarly && own != ours.weights.end() && own->shape.size() > 1) return each;
    }
    const WeightDifference* nearest = weightBehind(weights, model, stage);
    return nearest != nullptr && nearest->kind != WeightDifference::Kind::Missing ? std::optional(*nearest)
                                                                                  : std::nullopt;
}

}  // namespace

bool areComparable(const PassPair& passes) {
    return (!passes.ours.layers.empty() && !passes.theirs.layers.empty()) ||
           (!passes.positions.empty() && !logitsAt(passes.ours, std::ssize(passes.positions) - 1).empty());
}

std::optional<PassDifference> comparePasses(const PassPair& passes, const ModelInfo& model,
                                            std::span<const Rounding> rounding) {
    const auto& [positions, ours, theirs, dtype, checkpoint, isPatched] = passes;
    const ModelInfo& witness = theirs.model ? *theirs.model : model;
    const std::vector<Stage> stages = stagesOf(witness, model);
    // A program may run only the first few layers of a checkpoint.
    const bool isWhole = stages.size() < 3 || stages[stages.size() - 2].layerInA + 1 == std::ssize(witness.layers);
    std::vector<std::vector<float>> distances(positions.size());
    std::vector<StageSample> samples;
    for (int64_t line = 0; line < std::ssize(positions); ++line) {
        const auto due = isWhole ? logitsAt(theirs, line) : std::span<const float>();
        const float first = due.empty() ? 0 : due[0];
        distances[line] =
            distancesAt(stages, probesOf(theirs, line, due, first), probesOf(ours, line, logitsAt(ours, line), first));
        samples.push_back({distances[line], 0, positions[line]});
    }
    const WeightComparison weights = compareWeights(theirs.weights, ours.weights);
    const float noise = noiseOf(dtype, dtype, weights.rounding);
    std::vector<float> floors;
    for (const Rounding& each : rounding) raiseFloors(floors, stages, each, false);
    floors.resize(stages.size());
    for (float& floor : floors) floor = std::max(floor, kHarmless);
    const std::optional<WrongStage> wrong = judgeStages(stages, samples, noise, floors).first;
    if (!wrong) return std::nullopt;
    PassDifference found{stages[wrong->stage], *wrong};
    found.weight = weightBefore(weights, ours, model, found.stage);
    const auto& slice = ours.operations;
    const bool isInTime =
        slice && theirs.operations &&
        (!found.stage.isInLayer() || (slice->target == "layer" && slice->layer <= found.stage.layerInB));
    if (!isInTime || wrong->buildsUp) return found;
    const float least = 2 * wrong->noise;
    const OperationHints hints{.tolerances = {std::clamp(wrong->distance / 8, least, 3 * least), noiseOf(dtype, dtype)},
                               .weights = theirs.weights.empty() ? nullptr : &weights,
                               .fedInA = slice->index + 1,
                               .fedInB = slice->index + 1,
                               .settingWith = [&](double value, bool ofFirst) {
                                   return ofFirst ? keyWithValue(passes.theirs.config, value) : "";
                               }};
    found.operation = explainOperations(*theirs.operations, *slice, hints);
    return found;
}

}  // namespace genscope
