#define HWY_TARGET_INCLUDE "kernels/cpu/pointwise.cpp"
#include <numeric>

#include <hwy/foreach_target.h>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

void combine(const PairJob& job, float xScale, float yScale) {
    inParallel(job.count, job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t vector = begin; vector < end; ++vector) {
            for (int64_t at = 0, left = job.width; left > 0; at += kLanes, left -= kLanes) {
                V sum = load(job.x[vector] + at, left) * all(xScale);
                if (job.y.data != nullptr) sum = hn::MulAdd(load(job.y[vector] + at, left), all(yScale), sum);
                store(sum, job.x[vector] + at, left);
            }
        }
    });
}

/// The normal distribution's, by Abramowitz and Stegun's 7.1.26: off by under 1e-7.
HWY_INLINE V cumulativeNormal(V x) {
    const V z = hn::Abs(x) * all(0.70710678F);
    const V t = all(1) / hn::MulAdd(z, all(0.3275911F), all(1));
    V series = all(1.061405429F);
    for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
        series = hn::MulAdd(series, t, all(term));
    const V tail = all(0.5) * series * t * exponential(hn::Neg(z * z));
    return hn::IfThenElse(x < all(0), tail, all(1) - tail);
}

HWY_INLINE V curved(V x, Curve curve) {
    const V positive = hn::IfThenZeroElse(x < all(0), x);
    switch (curve) {
        case Curve::Silu: return x / (all(1) + exponential(hn::Neg(x)));
        case Curve::Gelu: return x * cumulativeNormal(x);
        // (1 + tanh u) / 2 is the logistic function of 2u.
        case Curve::GeluTanh:
            return x / (all(1) + exponential(all(-1.59576912F) * hn::MulAdd(x * x * x, all(0.044715F), x)));
        case Curve::Relu: return positive;
        case Curve::ReluSquared: return positive * positive;
        case Curve::Tanh: return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(Floats(), x));
    }
    return x;
}

void activate(const PairJob& job, Curve curve) {
    inParallel(job.count, 4 * job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        const bool gates = job.y.data != nullptr;
        for (int64_t vector = begin; vector < end; ++vector) {
            float* x = job.x[vector];
            const float* input = gates ? job.y[vector] : x;
            for (int64_t at = 0, left = job.width; left > 0; at += kLanes, left -= kLanes) {
                const V bent = curved(load(input + at, left), curve);
                store(gates ? load(x + at, left) * bent : bent, x + at, left);
            }
        }
    });
}

void normalizeGroup(const NormJob& job, int64_t vector, int64_t first, int64_t width) {
    const float* x = job.x[vector] + first;
    float mean = 0;
    if (job.bias != nullptr) {
        V sums = all(0);
        for (int64_t at = 0; at < width; at += kLanes) sums += load(x + at, width - at);
        mean = sumOf(sums) / static_cast<float>(width);
    }
    V squares = all(0);
    for (int64_t at = 0; at < width; at += kLanes) {
        const V centred = load(x + at, width - at, mean) - all(mean);
        squares = hn::MulAdd(centred, centred, squares);
    }
    const V inverse = all(1 / std::sqrt(sumOf(squares) / static_cast<float>(width) + job.epsilon));
    for (int64_t at = 0, left = width; left > 0; at += kLanes, left -= kLanes) {
        const V bias = job.bias != nullptr ? load(job.bias + first + at, left) : all(0);
        const V unit = (load(x + at, left) - all(mean)) * inverse;
        store(hn::MulAdd(unit, load(job.weight + first + at, left), bias), job.out[vector] + first + at, left);
    }
}

void normalize(const NormJob& job) {
    const int64_t width = job.width / job.groups;
    inParallel(job.count, job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t vector = begin; vector < end; ++vector) {
            for (int64_t first = 0; first < job.width; first += width) normalizeGroup(job, vector, first, width);
        }
    });
}

void turnHeads(float* x, int64_t heads, int64_t half, const float* cosines, const float* sines) {
    for (int64_t head = 0; head < heads; ++head, x += 2 * half) {
        for (int64_t at = 0, left = half; left > 0; at += kLanes, left -= kLanes) {
            const V low = load(x + at, left), high = load(x + half + at, left);
            const V cos = load(cosines + at, left), sin = load(sines + at, left);
            store(hn::NegMulAdd(high, sin, low * cos), x + at, left);
            store(hn::MulAdd(low, sin, high * cos), x + half + at, left);
        }
    }
}

void rotate(const RotationJob& job) {
    inParallel(job.count, 64 * job.half, [&](int64_t begin, int64_t end) HWY_ATTR {
        float* cosines = scratch(Scratch::Task, 2 * job.half);
        float* sines = cosines + job.half;
        for (int64_t vector = begin; vector < end; ++vector) {
            for (int64_t pair = 0; pair < job.half; ++pair) {
                float angle = 0;
                for (int64_t axis = 0; axis < job.axes; ++axis) {
                    angle += static_cast<float>(job.positions[axis * job.count + vector]) *
                             job.frequencies[axis * job.half + pair];
                }
                cosines[pair] = std::cos(angle) * job.scale;
                sines[pair] = std::sin(angle) * job.scale;
            }
            turnHeads(job.queries[vector], job.queryHeads, job.half, cosines, sines);
            turnHeads(job.keys[vector], job.keyHeads, job.half, cosines, sines);
        }
    });
}

double sumOfExponentials(const float* values, int64_t count, float shift) {
    constexpr int64_t kBlock = 256;
    double total = 0;
    for (int64_t first = 0; first < count; first += kBlock) {
        V sums = all(0);
        for (int64_t at = first; at < std::min(first + kBlock, count); at += kLanes)
            sums += exponential(load(values + at, count - at, -HUGE_VALF) - all(shift));
        total += sumOf(sums);
    }
    return total;
}

int64_t skipAtMost(const float* values, int64_t count, float bound) {
    int64_t at = 0;
    while (at + kLanes <= count && hn::AllTrue(Floats(), load(values + at) <= all(bound))) at += kLanes;
    return at;
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(combine);
HWY_EXPORT(activate);
HWY_EXPORT(normalize);
HWY_EXPORT(rotate);
HWY_EXPORT(sumOfExponentials);
HWY_EXPORT(skipAtMost);

void combine(const PairJob& job, float xScale, float yScale) {
    HWY_DYNAMIC_DISPATCH(combine)(job, xScale, yScale);
}

void activate(const PairJob& job, Curve curve) {
    HWY_DYNAMIC_DISPATCH(activate)(job, curve);
}

void normalize(const NormJob& job) {
    HWY_DYNAMIC_DISPATCH(normalize)(job);
}

void rotate(const RotationJob& job) {
    HWY_DYNAMIC_DISPATCH(rotate)(job);
}

int64_t firstAbove(std::span<const float> values, float bound) {
    const int64_t count = std::ssize(values);
    int64_t at = instructionSets().empty() ? 0 : HWY_DYNAMIC_DISPATCH(skipAtMost)(values.data(), count, bound);
    while (at < count && values[at] <= bound) ++at;
    return at;
}

double sumOfExponentials(std::span<const float> values, float shift) {
    // As many parts whatever the threads, so that the rounding is the same.
    constexpr int64_t kParts = 16;
    const int64_t count = std::ssize(values);
    const auto sumOf = [shift](std::span<const float> part) {
        if (!instructionSets().empty())
            return HWY_DYNAMIC_DISPATCH(sumOfExponentials)(part.data(), std::ssize(part), shift);
        double total = 0;
        for (const float value : part) total += std::exp(value - shift);
        return total;
    };
    std::array<double, kParts> totals{};
    inParallel(kParts, 4 * count / kParts, [&](int64_t begin, int64_t end) {
        for (int64_t part = begin; part < end; ++part)
            totals[part] = sumOf(values.first((part + 1) * count / kParts).subspan(part * count / kParts));
    });
    return std::accumulate(totals.begin(), totals.end(), 0.0);
}

}  // namespace genscope::kernels::cpu
#endif
