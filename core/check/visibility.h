#pragma once

#include "core/check/ledger.h"

/// Masks in terms of cache slots.
namespace genscope {

/// Whether it has a line for each query of each row, and a column for each slot up to the last one fed.
bool fitsStep(const MaskRecord& mask, const StepOutline& step);

/// The attention masks that fit the step, each with the first layer that took it.
struct LayerMask {
    const MaskRecord* mask;
    int64_t layer;
    std::optional<int64_t> window;
};
std::vector<LayerMask> attentionMasks(const StepRecord& step, const ModelInfo& model);

Runs seenSlots(const MaskRecord& mask, int64_t row, int64_t query);

/// The latest slot before `slot` that is among `seen`.
std::optional<int64_t> lastOtherKey(const Runs& seen, int64_t slot);

/// The slot that a query continues: the real one before it, unless positions and mask agree on another, as in packed
/// sequences and speculation trees. Nothing at the start of a sequence.
std::optional<int64_t> predecessorOf(const HeldRow& held, const StepOutline& step, std::span<const LayerMask> masks,
                                     int64_t row, int64_t index);

}  // namespace genscope
