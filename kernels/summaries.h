#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/jobs.h"

/// The figures that a trace keeps in place of a tensor. The formulas are part of the file format
/// (docs/trace-format.md), and are written once here for host and device.
namespace genscope::kernels {

inline constexpr int kProjections = 4;
inline constexpr std::uint32_t kFirstHashFactor = 0x9E3779B1U;
inline constexpr std::uint32_t kSecondHashFactor = 0x85EBCA6BU;

/// `vectors` contiguous vectors of `width` floats. Each `vectorsPerDigest` in a row are numbered as one tensor.
struct SummaryJob {
    const float* values;
    const float* previous;  // optional: the same vectors at an earlier time
    std::int64_t vectors;
    std::int64_t width;
    std::int64_t vectorsPerDigest;
};

/// Sums over one vector, or over part of one.
struct Summary {
    double squares;
    double changeSquares;
    double projection[kProjections];  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
    std::uint64_t digest;
    std::uint64_t previousDigest;
    std::int64_t nonFinite;
};

GENSCOPE_HOST_DEVICE inline std::uint32_t hashIndex(std::int64_t index) {
    std::uint32_t hash = static_cast<std::uint32_t>(index + 1) * kFirstHashFactor;
    hash = (hash ^ hash >> 15) * kSecondHashFactor;
    return hash ^ hash >> 13;
}

/// A digest is the sum of these, so it can be taken in any order.
GENSCOPE_HOST_DEVICE inline std::uint64_t digestTerm(std::uint32_t word, std::int64_t index) {
    return static_cast<std::uint64_t>(word) * (hashIndex(index) | 1U);
}

GENSCOPE_HOST_DEVICE inline std::uint32_t wordOf(float value) {
    std::uint32_t word = 0;
    if (value != 0) std::memcpy(&word, &value, sizeof word);  // -0 counts as 0
    return word;
}

/// The share of one lane of `lanes`, which takes every `lanes`-th value of a vector. The job is a `SummaryJob`, or
/// one with values of another type.
template <typename Job>
GENSCOPE_HOST_DEVICE Summary summarizeLane(const Job& job, std::int64_t vector, int lane, int lanes) {
    Summary sums{};
    const std::int64_t firstIndex = vector % job.vectorsPerDigest * job.width;
    for (std::int64_t column = lane; column < job.width; column += lanes) {
        const float value = job.values[vector * job.width + column];
        const std::uint32_t word = wordOf(value);
        sums.squares += static_cast<double>(value) * value;
        sums.digest += digestTerm(word, firstIndex + column);
        sums.nonFinite += (word & 0x7F800000U) == 0x7F800000U ? 1 : 0;
        if (job.previous) {
            const float previous = job.previous[vector * job.width + column];
            const double change = static_cast<double>(value) - previous;
            sums.changeSquares += change * change;
            sums.previousDigest += digestTerm(wordOf(previous), firstIndex + column);
        } else {
            const std::uint32_t signs = hashIndex(column) >> 16;
            for (int k = 0; k < kProjections; ++k) {
                sums.projection[k] += (static_cast<int>(signs >> k & 1U) * 2 - 1) * static_cast<double>(value);
            }
        }
    }
    return sums;
}

GENSCOPE_HOST_DEVICE inline void merge(Summary& into, const Summary& other) {
    into.squares += other.squares;
    into.changeSquares += other.changeSquares;
    for (int k = 0; k < kProjections; ++k) into.projection[k] += other.projection[k];
    into.digest += other.digest;
    into.previousDigest += other.previousDigest;
    into.nonFinite += other.nonFinite;
}

namespace cpu {
/// Writes one summary a vector. Projections are taken only without `previous`.
void summarize(const SummaryJob& job, Summary* summaries);
/// The same for some of the vectors, on the caller's thread.
void summarizeSome(const SummaryJob& job, std::int64_t begin, std::int64_t end, Summary* summaries);
}  // namespace cpu

}  // namespace genscope::kernels
