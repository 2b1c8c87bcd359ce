#include "core/check/visibility.h"

#include <algorithm>

namespace genscope {

bool fitsStep(const MaskRecord& mask, const StepOutline& step) {
    if (mask.rows != step.rows && mask.rows != 1) return false;
    if (mask.kind == kRecurrent) return mask.queries == 1 && mask.keys == step.fed;
    return mask.queries == step.fed && mask.firstKey + mask.keys >= step.past + step.fed;
}

std::vector<LayerMask> attentionMasks(const StepRecord& step, const ModelInfo& model) {
    std::vector<LayerMask> masks;
    for (const LayerRecord& layer : step.layers) {
        if (!layer.mask) continue;
        const LayerMask taken{&step.masks[*layer.mask], layer.layer, model.layers[layer.layer].window};
        const bool isNew = std::ranges::none_of(
            masks, [&](const LayerMask& other) { return other.mask == taken.mask && other.window == taken.window; });
        if (isNew && taken.mask->kind != kRecurrent && fitsStep(*taken.mask, step)) masks.push_back(taken);
    }
    return masks;
}

Runs seenSlots(const MaskRecord& mask, int64_t row, int64_t query) {
    Runs slots = mask.runsOf(mask.rows == 1 ? 0 : row, query);
    for (Range& run : slots) run = {run.begin + mask.firstKey, run.end + mask.firstKey};
    return slots;
}

std::optional<int64_t> lastOtherKey(const Runs& seen, int64_t slot) {
    const Runs earlier = intersect(seen, Runs{{0, slot}});
    return earlier.empty() ? std::nullopt : std::optional(earlier.back().end - 1);
}

std::optional<int64_t> predecessorOf(const HeldRow& held, const StepOutline& step, std::span<const LayerMask> masks,
                                     int64_t row, int64_t index) {
    const int64_t slot = step.past + index;
    const auto before = held.realBefore(slot);
    const auto& position = held.at(slot).position;
    const auto continues = [&](int64_t key) {
        return !held.knows(key) || !held.at(key).position || *held.at(key).position + 1 == position;
    };
    if (!before || !position || masks.empty() || continues(*before)) return before;
    const auto key = lastOtherKey(seenSlots(*masks.front().mask, row, index), slot);
    return !key || continues(*key) ? key : before;
}

}  // namespace genscope
