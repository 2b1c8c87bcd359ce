#pragma once

#include "core/trace/records.h"

/// How far one computation of a position is from another. docs/trace-format.md has the formulas.
namespace genscope {

/// The relative distance between two runs of a model that rounding in this dtype can explain.
float toleranceOf(const std::string& dtype);

/// What rounding explains in one model: some times a floor that was measured, or else the dtype's fixed tolerance.
class Tolerance {
public:
    explicit Tolerance(const std::string& dtype) : fixed_(toleranceOf(dtype)) {}

    /// The largest of the floors that it is given counts.
    void widen(const Rounding& rounding);
    /// Nothing stands for the logits.
    float at(std::optional<int64_t> layer) const;

private:
    float fixed_;
    Rounding floor_;
};

/// One layer's output at one position.
struct LayerOutput {
    int64_t layer;
    std::span<const float> projection;
    float norm;
};

/// Of the layers that could be read. A place is row × fed + index.
std::vector<LayerOutput> outputsAt(const StepRecord& step, int64_t place);
std::vector<LayerOutput> outputsAt(const ReferenceOutput& output, int64_t offset);

/// By layer, relative to the outputs' length, up to the last that both have. It is 0 for one that either lacks.
std::vector<float> layerDistances(std::span<const LayerOutput> a, std::span<const LayerOutput> b);

/// The largest difference, relative to the largest of the logits.
float logitDistance(std::span<const float> a, std::span<const float> b);

/// The same between two lists of the best tokens, token by token. One that a list lacks lies below all that it has.
float logitDistance(const TopK& a, const TopK& b);

/// "0.31%", "42%", "350%". The distance from a value that is not finite is "∞%".
std::string formatDistance(float distance);

/// Takes in the distances of one more position of the gap's row.
void widen(ReferenceGap& gap, std::span<const float> distances, int64_t index);

}  // namespace genscope
