#pragma once

#include "core/trace/reader.h"

namespace genscope {

/// The relative distance between two runs of a model that rounding in this dtype can explain.
float toleranceOf(const std::string& dtype);

/// For each layer that both records reached, how far apart two positions' outputs are, relative to their length.
/// Positions are given as row × fed + index.
std::vector<float> layerDistances(const StepRecord& a, int64_t placeInA, const StepRecord& b, int64_t placeInB);

/// The largest difference, relative to the largest of the logits.
float logitDistance(std::span<const float> a, std::span<const float> b);

/// Whether rounding can change which experts a token goes to, at this layer or before it.
bool routingCanFlip(const ModelInfo& model, const std::string& dtype, int64_t layer);

/// The `reference-mismatch` rule.
void judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict);

}  // namespace genscope
