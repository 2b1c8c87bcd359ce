#pragma once

#include "core/trace/records.h"

namespace genscope {

/// An attention mask that fits its step, with the first layer that took it.
struct LayerMask {
    const MaskRecord* mask;
    int64_t layer;
    std::optional<int64_t> window;
    bool mayHaveWindow;
    std::optional<int64_t> chunk;
};

std::vector<LayerMask> attentionMasks(const StepRecord& step, const ModelInfo& model);

/// The keys that a sequence's cache no longer holds, though the layer's window reaches them.
Runs evictedKeys(const LayerMask& taken, const SequenceRecord& sequence, int64_t index);

}  // namespace genscope
