#pragma once

#include "core/trace/records.h"

/// The one comparison of two computations, which `diff`, replay, the reference and the rules all use.
/// docs/trace-format.md has the formulas.
namespace genscope {

/// The summary of one vector: a layer's output at one position, or that of a part of a layer.
struct Probe {
    int64_t layer;
    std::span<const float> projection;
    float norm;
};

/// All that one computation shows of one position. It points into the record that it was taken from.
struct Probes {
    std::vector<Probe> layers;  // those that could be read
    TopK logits;                // empty unless a token was predicted there
    std::vector<Probe> parts;   // of all layers, in order. The norm is negative for one that could not be read
};

Probes probesAt(const StepRecord& step, int64_t row, int64_t index);
/// Of `layers`, from arrays of [layers, positions, kProjections] and [layers, positions].
Probes probesIn(std::span<const int64_t> layers, std::span<const float> projection, std::span<const float> norm,
                int64_t position = 0);
/// From an array of [parts, positions, kProjections + 1].
std::vector<Probe> partsIn(const FloatArray& summaries, int64_t position);
/// Another computation's `logits` of the tokens in `top`. Empty unless there is one for each.
TopK logitsOfSameTokens(const TopK& top, std::vector<float> logits);

/// How far two computations are apart, relative to their size.
struct Distances {
    std::vector<float> layers;    // up to the last that both have; 0 for one that either lacks
    std::optional<float> logits;  // if both have them
};

Distances distancesBetween(const Probes& a, const Probes& b);

/// Relative to the larger of their norms, or to `longest` if that is more.
float distanceBetween(const Probe& a, const Probe& b, double longest = 1e-30);

/// The distance between two runs of a model that rounding in this dtype can explain.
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

enum class Agreement : std::uint8_t { Agrees, Differs, NotComparable };

struct Comparison {
    Agreement agreement = Agreement::NotComparable;
    // The rest describe the first value that differs.
    std::optional<int64_t> layer;  // nothing for the logits
    float distance = 0;
    float tolerance = 0;
    std::string part;  // set if it is what that part adds that differs, and not the layer's output

    bool agrees() const { return agreement == Agreement::Agrees; }
    bool differs() const { return agreement == Agreement::Differs; }
};

/// Layers are held to `share` of their tolerance.
Comparison compare(const Distances& distances, const Tolerance& tolerance, float share = 1);

/// Takes in the distances of one more position of the gap's row.
void widen(ReferenceGap& gap, const Distances& distances, int64_t index);

/// "0.31%", "42%", "350%". The distance from a value that is not finite is "∞%".
std::string formatDistance(float distance);

}  // namespace genscope
