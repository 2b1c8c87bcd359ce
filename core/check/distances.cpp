#include "core/check/distances.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace genscope {
namespace {

LayerOutput outputOf(int64_t layer, const FloatArray& projection, const FloatArray& norm, int64_t place) {
    return {layer, std::span(projection.values).subspan(place * kProjections, kProjections), norm.values[place]};
}

}  // namespace

float toleranceOf(const std::string& dtype) {
    // Measured; docs/rules/reference-mismatch.md says how.
    return dtype == "bfloat16" ? 0.2F : dtype == "float16" ? 0.03F : 0.001F;
}

void Tolerance::widen(const Rounding& rounding) {
    floor_.layers.resize(std::max(floor_.layers.size(), rounding.layers.size()));
    for (size_t layer = 0; layer < rounding.layers.size(); ++layer)
        floor_.layers[layer] = std::max(floor_.layers[layer], rounding.layers[layer]);
    floor_.logits = std::max(floor_.logits, rounding.logits);
}

float Tolerance::at(std::optional<int64_t> layer) const {
    // Measured; docs/rules/reference-mismatch.md says how.
    constexpr float kTimesTheFloor = 3;
    constexpr float kMost = 0.5F;
    if (floor_.layers.empty() || layer >= std::ssize(floor_.layers)) return fixed_;
    // Few logits are measured, so they get at least the last layer's.
    const float floor = layer ? floor_.layers[*layer] : std::max(floor_.layers.back(), floor_.logits.value_or(0));
    return std::min(kTimesTheFloor * floor, kMost);
}

std::vector<LayerOutput> outputsAt(const StepRecord& step, int64_t place) {
    std::vector<LayerOutput> outputs;
    for (const LayerRecord& layer : step.layers) {
        if (!layer.norm.values.empty() && !layer.projection.values.empty())
            outputs.push_back(outputOf(layer.layer, layer.projection, layer.norm, place));
    }
    return outputs;
}

std::vector<LayerOutput> outputsAt(const ReferenceOutput& output, int64_t offset) {
    std::vector<LayerOutput> outputs;
    outputs.reserve(output.layers.size());
    for (const int64_t layer : output.layers) {
        const int64_t place = std::ssize(outputs) * output.norm.shape[1] + offset;
        outputs.push_back(outputOf(layer, output.projection, output.norm, place));
    }
    return outputs;
}

std::vector<float> layerDistances(std::span<const LayerOutput> a, std::span<const LayerOutput> b) {
    std::vector<float> distances;
    // Rounding errors stay in the residual stream, even where a later layer takes most of its length out again.
    double longest = 1e-30;
    for (const LayerOutput& x : a) {
        const auto y = std::ranges::find(b, x.layer, &LayerOutput::layer);
        if (y == b.end()) continue;
        distances.resize(std::max(std::ssize(distances), x.layer + 1));
        if (!std::isfinite(x.norm) || !std::isfinite(y->norm)) {
            distances[x.layer] = std::isfinite(x.norm) == std::isfinite(y->norm) ? 0 : HUGE_VALF;
            continue;
        }
        double squares = 0;
        for (int64_t k = 0; k < kProjections; ++k) squares += std::pow(x.projection[k] - y->projection[k], 2);
        longest = std::max<double>({longest, x.norm, y->norm});
        const double apart = std::max<double>(std::sqrt(squares / kProjections), std::abs(x.norm - y->norm));
        distances[x.layer] = static_cast<float>(apart / longest);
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

float logitDistance(const TopK& a, const TopK& b) {
    // Among NaNs the order says nothing.
    const auto isBroken = [](const TopK& top) { return !top.logits.empty() && !std::isfinite(top.logits[0]); };
    if (isBroken(a) || isBroken(b) || a.logits.empty() || b.logits.empty()) return logitDistance(a.logits, b.logits);
    std::vector<float> listed;
    std::vector<float> others;
    for (const auto& [ours, theirs] : {std::pair(&a, &b), std::pair(&b, &a)}) {
        for (size_t rank = 0; rank < ours->ids.size(); ++rank) {
            const auto twin = std::ranges::find(theirs->ids, ours->ids[rank]);
            listed.push_back(ours->logits[rank]);
            others.push_back(twin != theirs->ids.end() ? theirs->logits[twin - theirs->ids.begin()]
                                                       : std::min(listed.back(), theirs->logits.back()));
        }
    }
    return logitDistance(listed, others);
}

std::string formatDistance(float distance) {
    const double percent = 100.0 * distance;
    if (!std::isfinite(percent)) return "∞%";
    return percent < 10 ? fmt::format("{:.2g}%", percent) : fmt::format("{:.0f}%", percent);
}

void widen(ReferenceGap& gap, std::span<const float> distances, int64_t index) {
    gap.layers.resize(std::max(gap.layers.size(), distances.size()));
    gap.index.resize(gap.layers.size(), index);
    for (size_t layer = 0; layer < distances.size(); ++layer) {
        if (distances[layer] < gap.layers[layer]) continue;
        gap.layers[layer] = distances[layer];
        gap.index[layer] = index;
    }
}

}  // namespace genscope
