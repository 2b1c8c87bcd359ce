#include "core/check/visibility.h"

#include <algorithm>
#include <utility>

namespace genscope {

std::vector<LayerMask> attentionMasks(const StepRecord& step, const ModelInfo& model) {
    std::vector<LayerMask> masks;
    bool isPoisoned = false;
    for (const LayerRecord& layer : step.layers) {
        // Scores that are NaN or infinite hide nothing, so the mask cannot be read from them. A query that sees no key
        // is the one way in which a mask makes such numbers itself.
        if (std::exchange(isPoisoned, isPoisoned || layer.nonFinite > 0) || !layer.mask) continue;
        if (isPoisoned && std::ranges::none_of(step.masks[*layer.mask].runs, &Runs::empty)) continue;
        const LayerInfo& info = model.layers[layer.layer];
        const LayerMask taken{&step.masks[*layer.mask], layer.layer, info.window, info.mayHaveWindow, info.chunk};
        const bool isNew = std::ranges::none_of(
            masks, [&](const LayerMask& other) { return other.mask == taken.mask && other.window == taken.window; });
        if (isNew && taken.mask->kind != kRecurrent && fits(*taken.mask, step)) masks.push_back(taken);
    }
    return masks;
}

Runs evictedKeys(const LayerMask& taken, const SequenceRecord& sequence, int64_t index) {
    const KeyRead* read = findRead(*taken.mask, index);
    const std::string& kind = taken.mask->kind;
    if (read == nullptr || (kind != kFullAttention && kind != kSlidingAttention)) return {};
    return intersect(read->lost, Runs{{taken.window ? sequence.past - *taken.window + 1 : 0, sequence.past}});
}

}  // namespace genscope
