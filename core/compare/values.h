#pragma once

#include "core/trace/records.h"

/// Finds one program's tensors among another's by their numbers, whatever their names and layouts.
namespace genscope {

/// How far the rows of `own` are from the nearest pieces of `others`. Heads may be split or joined, projections fused,
/// and channels interleaved. It is exact only up to a few times `tolerance`.
float distanceAmong(const FloatArray& own, std::span<const FloatArray* const> others, float tolerance);

struct Arrangement {
    float factor = 1;
    bool isInterleaved = false;  // one has the channels of a row in pairs, and the other in halves
};

/// Nothing unless `own` is a multiple of `other`, once their axes are in the same order.
std::optional<Arrangement> arrangementOf(const FloatArray& own, const FloatArray& other, float tolerance);

enum class Pairing : std::uint8_t { Neighbours, Halves };

/// Which channels were rotated into each other, if that is all that was done to `before`.
std::optional<Pairing> rotationBetween(const FloatArray& before, const FloatArray& after, float tolerance);

/// A rotary embedding turns pair `i` of `n` by `position * base^(-i / n)`.
struct Frequency {
    double base = 0;
    double position = 0;
};

/// Those of the last row, if it was turned so.
std::optional<Frequency> frequencyBetween(const FloatArray& before, const FloatArray& after, Pairing pairing);

}  // namespace genscope
