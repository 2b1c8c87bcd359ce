#pragma once

#include <cmath>

#include "kernels/jobs.h"

/// Arithmetic on one value, for host and device. The 16- and 8-bit types are converted by hand, so that the host runs
/// the very code that a GPU does.
namespace genscope::kernels {

using genscope::bitsAs;

GENSCOPE_HOST_DEVICE inline float toFloat(float value) {
    return value;
}

GENSCOPE_HOST_DEVICE inline float toFloat(BFloat16 value) {
    return widenBFloat16(value.bits);
}

GENSCOPE_HOST_DEVICE inline float toFloat(Float16 value) {
    return widenFloat16(value.bits);
}

GENSCOPE_HOST_DEVICE inline float toFloat(Float8E4M3 value) {
    return widenFloat8E4M3(value.bits);
}

GENSCOPE_HOST_DEVICE inline float toFloat(Float8E5M2 value) {
    return widenFloat8E5M2(value.bits);
}

/// Each rounds to the nearest, and a tie to the even.
GENSCOPE_HOST_DEVICE inline void assign(float& to, float value) {
    to = value;
}

GENSCOPE_HOST_DEVICE inline void assign(BFloat16& to, float value) {
    const auto word = bitsAs<std::uint32_t>(value);
    const bool isNan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    to.bits = static_cast<std::uint16_t>(isNan ? 0x7FC0U : (word + 0x7FFFU + (word >> 16 & 1U)) >> 16);
}

GENSCOPE_HOST_DEVICE inline void assign(Float16& to, float value) {
    const auto word = bitsAs<std::uint32_t>(value);
    const std::uint32_t size = word & 0x7FFFFFFFU;
    std::uint32_t bits = size > 0x7F800000U ? 0x7E00U : 0x7C00U;
    if (size < 0x38800000U) {
        // Subnormal. Beside a half, a float's last place is worth 2^-24, as float16's is here.
        bits = bitsAs<std::uint32_t>(bitsAs<float>(size) + 0.5F) - 0x3F000000U;
    } else if (size < 0x47800000U) {
        bits = (size - 0x38000000U + 0xFFFU + (size >> 13 & 1U)) >> 13;
    }
    to.bits = static_cast<std::uint16_t>(bits | (word >> 16 & 0x8000U));
}

/// The SSM's dt: biased, through softplus, and clamped. A NaN stays one.
template <typename T>
GENSCOPE_HOST_DEVICE float stepOf(const ScanJob<T>& job, int64_t position, int64_t head) {
    const float biased = toFloat(job.step[position][head]) + (job.stepBias != nullptr ? job.stepBias[head] : 0);
    const float step = biased > 20 ? biased : log1pf(expf(biased));
    return step < job.minStep ? job.minStep : step > job.maxStep ? job.maxStep : step;
}

}  // namespace genscope::kernels
