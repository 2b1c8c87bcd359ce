#include "core/check/reference_gaps.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace genscope {
namespace {

constexpr const char* kRule = "reference-mismatch";

struct Excess {
    const ReferenceGap* gap;
    std::optional<int64_t> layer;  // nothing for the logits
    float distance;
};

std::optional<Excess> firstExcess(const ReferenceGap& gap, const ModelInfo& model) {
    const float tolerance = toleranceOf(model.dtype);
    for (size_t layer = 0; layer < std::min(gap.layers.size(), model.layers.size()); ++layer) {
        if (!(gap.layers[layer] <= tolerance)) return Excess{&gap, layer, gap.layers[layer]};
    }
    if (gap.logits && !(*gap.logits <= tolerance)) return Excess{&gap, std::nullopt, *gap.logits};
    return std::nullopt;
}

std::string describe(const Excess& excess, const StepOutline& step, const ModelInfo& model) {
    const ReferenceGap& gap = *excess.gap;
    std::string where = excess.layer ? fmt::format("layer {}", *excess.layer) : "the logits";
    if (excess.layer && *excess.layer < std::ssize(gap.index) &&
        Range{0, step.fed}.contains(gap.index[*excess.layer])) {
        where += fmt::format(", slot {}", step.past + gap.index[*excess.layer]);
    }
    if (step.rows > 1) where += fmt::format(" of row {}", gap.row);
    const char* cause = !excess.layer    ? "Every layer agrees, so look at the final norm, the head and any scaling"
                        : step.past == 0 ? "No cache is involved yet, so look at this layer's code, weights and inputs"
                                         : "Earlier layers agree, so look at how this layer uses its cache or state";
    return fmt::format(
        "Step {} parts from a cache-free forward pass over the same sequence at {}: it is off by {:.2g}%, where "
        "{} rounding explains {:.2g}%. {}.",
        gap.step, where, 100 * std::min(excess.distance, 0.99F), model.dtype, 100 * toleranceOf(model.dtype), cause);
}

}  // namespace

float toleranceOf(const std::string& dtype) {
    // Measured; docs/rules/reference-mismatch.md says how.
    return dtype == "bfloat16" ? 0.2F : dtype == "float16" ? 0.03F : 0.001F;
}

std::vector<float> layerDistances(const StepRecord& a, int64_t placeInA, const StepRecord& b, int64_t placeInB) {
    constexpr int64_t kProjections = LayerRecord::kProjections;
    std::vector<float> distances;
    // Rounding errors stay in the residual stream, even where a later layer takes most of its length out again.
    double longest = 1e-30;
    for (size_t layer = 0; layer < std::min(a.layers.size(), b.layers.size()); ++layer) {
        const LayerRecord& x = a.layers[layer];
        const LayerRecord& y = b.layers[layer];
        if (x.layer != y.layer || x.layer != std::ssize(distances)) break;
        if (x.norm.values.empty() || y.norm.values.empty() || x.projection.values.empty() ||
            y.projection.values.empty())
            break;
        const double xNorm = x.norm.values[placeInA];
        const double yNorm = y.norm.values[placeInB];
        if (!std::isfinite(xNorm) || !std::isfinite(yNorm)) {
            distances.push_back(std::isfinite(xNorm) == std::isfinite(yNorm) ? 0 : HUGE_VALF);
            continue;
        }
        double squares = 0;
        for (int64_t k = 0; k < kProjections; ++k) {
            squares += std::pow(
                x.projection.values[placeInA * kProjections + k] - y.projection.values[placeInB * kProjections + k], 2);
        }
        longest = std::max({longest, xNorm, yNorm});
        distances.push_back(
            static_cast<float>(std::max(std::sqrt(squares / kProjections), std::abs(xNorm - yNorm)) / longest));
    }
    return distances;
}

float logitDistance(std::span<const float> a, std::span<const float> b) {
    float largest = 1;
    float difference = 0;
    for (size_t index = 0; index < std::min(a.size(), b.size()); ++index) {
        if (std::isfinite(a[index]) != std::isfinite(b[index])) return HUGE_VALF;
        if (!std::isfinite(a[index])) continue;
        largest = std::max({largest, std::abs(a[index]), std::abs(b[index])});
        difference = std::max(difference, std::abs(a[index] - b[index]));
    }
    return difference / largest;
}

bool routingCanFlip(const ModelInfo& model, const std::string& dtype, int64_t layer) {
    if (dtype != "bfloat16" && dtype != "float16") return false;
    const auto layers = std::span(model.layers).first(std::min(layer + 1, std::ssize(model.layers)));
    return std::ranges::any_of(
        layers, [](const LayerInfo& info) { return std::ranges::count(info.blocks, "moe", &BlockInfo::kind) > 0; });
}

void judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict) {
    std::vector<Excess> excesses;
    int64_t judgedSinceFirst = 0;
    for (const ReferenceGap& gap : gaps) {
        if (!gap.problem.empty()) verdict.unchecked.try_emplace(kRule, gap.problem);
        if (!gap.problem.empty() || gap.step >= std::ssize(trace.steps())) continue;
        if (const auto excess = firstExcess(gap, trace.model(trace.steps()[gap.step].model)))
            excesses.push_back(*excess);
        judgedSinceFirst += excesses.empty() ? 0 : 1;
    }
    // A near tie between two experts throws one token off. A bug throws off most of those that follow it.
    constexpr int64_t kFewestToTell = 4;
    const bool persists = std::ssize(excesses) >= kFewestToTell && 4 * std::ssize(excesses) > 3 * judgedSinceFirst;
    for (const Excess& excess : excesses) {
        const StepOutline& step = trace.steps()[excess.gap->step];
        const ModelInfo& model = trace.model(step.model);
        if (!persists && routingCanFlip(model, model.dtype, excess.layer.value_or(std::ssize(model.layers)))) {
            verdict.unchecked.try_emplace(kRule,
                                          "a few steps differ after a layer of experts, as a near tie in "
                                          "routing would make them; run in float32 to be sure");
            continue;
        }
        verdict.findings.push_back({.rule = kRule,
                                    .severity = kError,
                                    .step = step.step,
                                    .lastStep = excesses.back().gap->step,
                                    .layer = excess.layer,
                                    .row = excess.gap->row,
                                    .message = describe(excess, step, model),
                                    .source = trace.record(step.step)->source});
        return;
    }
}

}  // namespace genscope
