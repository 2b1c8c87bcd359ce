#include "core/compare/probes.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace genscope {
namespace {

std::vector<float> layerDistances(std::span<const Probe> a, std::span<const Probe> b) {
    std::vector<float> distances;
    // Rounding errors stay in the residual stream, even where a later layer takes most of its length out again.
    double longest = 1e-30;
    for (const Probe& x : a) {
        const auto y = std::ranges::find(b, x.layer, &Probe::layer);
        if (y == b.end()) continue;
        distances.resize(std::max(std::ssize(distances), x.layer + 1));
        distances[x.layer] = distanceBetween(x, *y, longest);
        if (std::isfinite(x.norm) && std::isfinite(y->norm)) longest = std::max<double>({longest, x.norm, y->norm});
    }
    return distances;
}

/// Token by token. A token that one list lacks lies below all that it has.
float logitDistance(const TopK& a, const TopK& b) {
    // Among NaNs the order says nothing.
    const bool goesByRank = !std::isfinite(a.logits[0]) || !std::isfinite(b.logits[0]);
    float largest = 1;
    float difference = 0;
    for (const auto& [ours, theirs] : {std::pair(&a, &b), std::pair(&b, &a)}) {
        for (size_t rank = 0; rank < ours->logits.size(); ++rank) {
            const size_t twin =
                goesByRank ? rank : std::ranges::find(theirs->ids, ours->ids[rank]) - theirs->ids.begin();
            if (goesByRank && twin >= theirs->logits.size()) break;
            const float own = ours->logits[rank];
            const float other =
                twin < theirs->logits.size() ? theirs->logits[twin] : std::min(own, theirs->logits.back());
            if (std::isfinite(own) != std::isfinite(other)) return HUGE_VALF;
            if (!std::isfinite(own)) continue;
            largest = std::max({largest, std::abs(own), std::abs(other)});
            difference = std::max(difference, std::abs(own - other));
        }
    }
    return difference / largest;
}

Probe probeOf(int64_t layer, std::span<const float> projection, std::span<const float> norm, int64_t place) {
    return {layer, projection.subspan(place * kProjections, kProjections), norm[place]};
}

}  // namespace

float distanceBetween(const Probe& a, const Probe& b, double longest) {
    if (!std::isfinite(a.norm) || !std::isfinite(b.norm))
        return std::isfinite(a.norm) == std::isfinite(b.norm) ? 0 : HUGE_VALF;
    double squares = 0;
    for (int64_t k = 0; k < kProjections; ++k) squares += std::pow(a.projection[k] - b.projection[k], 2);
    const double apart = std::max<double>(std::sqrt(squares / kProjections), std::abs(a.norm - b.norm));
    return static_cast<float>(apart / std::max<double>({longest, a.norm, b.norm}));
}

std::vector<Probe> partsIn(const FloatArray& summaries, int64_t position) {
    std::vector<Probe> parts;
    for (int64_t part = 0; !summaries.values.empty() && part < summaries.shape[0]; ++part) {
        const int64_t first = part * (std::ssize(summaries.values) / summaries.shape[0]);
        const auto own = std::span(summaries.values).subspan(first + position * (kProjections + 1), kProjections + 1);
        parts.push_back({part, own.first(kProjections), own.back()});
    }
    return parts;
}

Probes probesAt(const StepRecord& step, int64_t row, int64_t index) {
    Probes probes{.parts = partsIn(step.parts, row * step.fed + index)};
    for (const LayerRecord& layer : step.layers) {
        if (layer.norm.values.empty() || layer.projection.values.empty()) continue;
        probes.layers.push_back(
            probeOf(layer.layer, layer.projection.values, layer.norm.values, row * step.fed + index));
    }
    const RowRecord* outcome = step.outcomeOf(step.sequenceAt(row, index));
    if (outcome != nullptr && outcome->choiceIndex == index) probes.logits = outcome->top;
    return probes;
}

Probes probesIn(std::span<const int64_t> layers, std::span<const float> projection, std::span<const float> norm,
                int64_t position) {
    Probes probes;
    for (const int64_t layer : layers) {
        const int64_t line = std::ssize(probes.layers) * (std::ssize(norm) / std::ssize(layers));
        probes.layers.push_back(probeOf(layer, projection, norm, line + position));
    }
    return probes;
}

TopK logitsOfSameTokens(const TopK& top, std::vector<float> logits) {
    return logits.size() == top.ids.size() ? TopK{top.ids, std::move(logits)} : TopK();
}

Distances distancesBetween(const Probes& a, const Probes& b) {
    Distances distances{layerDistances(a.layers, b.layers)};
    if (!a.logits.logits.empty() && !b.logits.logits.empty()) distances.logits = logitDistance(a.logits, b.logits);
    return distances;
}

float toleranceOf(const std::string& dtype) {
    // Measured; docs/rules/reference-mismatch.md says how.
    return dtype == "bfloat16" || dtype == "int8" ? 0.2F : dtype == "float16" ? 0.03F : 0.001F;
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

Comparison compare(const Distances& distances, const Tolerance& tolerance, float share) {
    for (int64_t layer = 0; layer < std::ssize(distances.layers); ++layer) {
        const float most = share * tolerance.at(layer);
        if (!(distances.layers[layer] <= most)) return {Agreement::Differs, layer, distances.layers[layer], most};
    }
    if (distances.logits && !(*distances.logits <= tolerance.at({})))
        return {Agreement::Differs, std::nullopt, *distances.logits, tolerance.at({})};
    return {distances.layers.empty() && !distances.logits ? Agreement::NotComparable : Agreement::Agrees};
}

void widen(ReferenceGap& gap, const Distances& distances, int64_t index) {
    gap.layers.resize(std::max(gap.layers.size(), distances.layers.size()));
    gap.index.resize(std::max<size_t>(gap.layers.size(), 1), index);
    for (size_t layer = 0; layer < distances.layers.size(); ++layer) {
        if (distances.layers[layer] < gap.layers[layer]) continue;
        gap.layers[layer] = distances.layers[layer];
        gap.index[layer] = index;
    }
    if (!distances.logits) return;
    gap.logits = std::max(gap.logits, distances.logits);
    if (gap.layers.empty()) gap.index = {index};
}

std::string formatDistance(float distance) {
    const double percent = 100.0 * distance;
    if (!std::isfinite(percent)) return "∞%";
    return percent < 10 ? fmt::format("{:.2g}%", percent) : fmt::format("{:.0f}%", percent);
}

}  // namespace genscope
