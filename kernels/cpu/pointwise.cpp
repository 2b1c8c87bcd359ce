#define HWY_TARGET_INCLUDE "kernels/cpu/pointwise.cpp"
#include <numeric>

#include <hwy/foreach_target.h>

#include "kernels/cpu/panels.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Calls `work(at, count)` for each kLanes of `width`. The count is a constant but for the last, which may be short.
template <typename Work>
HWY_INLINE void forLanes(int64_t width, Work work) {
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) work(at, kLanes);
    if (at < width) work(at, width - at);
}

void convert(const PairJob& job) {
    inParallel(job.count, job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t vector = begin; vector < end; ++vector) convertValues(job.y[vector], job.width, job.x[vector]);
    });
}

void convertTransposed(const PairJob& job) {
    constexpr int64_t kSide = 64;
    inParallel(ceilDiv(job.count, kSide), kSide * job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        const Vectors<float> square{scratch(Scratch::Task, kSide * kSide), kSide};
        for (int64_t first = begin * kSide; first < end * kSide; first += kSide) {
            for (int64_t at = 0; at < job.width; at += kSide) {
                const int64_t count = std::min(kSide, job.count - first), width = std::min(kSide, job.width - at);
                transpose(Vectors<const float>{job.y.as<float>()[at] + first, job.y.stride}, width, count, square);
                for (int64_t row = 0; row < count; ++row) convertValues(square[row], width, job.x[first + row] + at);
            }
        }
    });
}

void combine(const PairJob& job, float xScale, float yScale) {
    inParallel(job.count, job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        const bool adds = job.y.isGiven();
        for (int64_t vector = begin; vector < end; ++vector) {
            const AnyPointer x = job.x[vector], y = job.y[vector];
            forLanes(job.width, [=](int64_t at, int64_t count) GENSCOPE_INLINED {
                const V scaled = load(x + at, count) * all(xScale);
                store(adds ? hn::MulAdd(load(y + at, count), all(yScale), scaled) : scaled, x + at, count);
            });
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
        const bool gates = job.y.isGiven();
        for (int64_t vector = begin; vector < end; ++vector) {
            const AnyPointer x = job.x[vector], input = gates ? job.y[vector] : x;
            forLanes(job.width, [=](int64_t at, int64_t count) GENSCOPE_INLINED {
                const V bent = curved(load(input + at, count), curve);
                store(gates ? load(x + at, count) * bent : bent, x + at, count);
            });
        }
    });
}

void normalizeGroup(const NormJob& job, int64_t vector, int64_t first, int64_t width) {
    float* x = scratch(Scratch::Task, width);
    convertValues(job.x[vector] + first, width, x);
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
    const AnyPointer out = job.out[vector] + first;
    const float* weight = job.weight + first;
    const float* bias = job.bias != nullptr ? job.bias + first : nullptr;
    forLanes(width, [=](int64_t at, int64_t count) GENSCOPE_INLINED {
        const V unit = (load(x + at, count) - all(mean)) * inverse;
        store(hn::MulAdd(unit, load(weight + at, count), bias != nullptr ? load(bias + at, count) : all(0)), out + at,
              count);
    });
}

void normalize(const NormJob& job) {
    const int64_t width = job.width / job.groups;
    inParallel(job.count, job.width, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t vector = begin; vector < end; ++vector) {
            for (int64_t first = 0; first < job.width; first += width) normalizeGroup(job, vector, first, width);
        }
    });
}

void turnHeads(AnyPointer heads, int64_t headCount, int64_t half, const float* cosines, const float* sines) {
    for (int64_t head = 0; head < headCount; ++head) {
        const AnyPointer lows = heads + 2 * half * head, highs = lows + half;
        forLanes(half, [=](int64_t at, int64_t count) GENSCOPE_INLINED {
            const V low = load(lows + at, count), high = load(highs + at, count);
            const V cos = load(cosines + at, count), sin = load(sines + at, count);
            store(hn::NegMulAdd(high, sin, low * cos), lows + at, count);
            store(hn::MulAdd(low, sin, high * cos), highs + at, count);
        });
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

HWY_EXPORT(convert);
HWY_EXPORT(convertTransposed);
HWY_EXPORT(combine);
HWY_EXPORT(activate);
HWY_EXPORT(normalize);
HWY_EXPORT(rotate);
HWY_EXPORT(sumOfExponentials);
HWY_EXPORT(skipAtMost);

void convert(const PairJob& job) {
    HWY_DYNAMIC_DISPATCH(convert)(job);
}

void convertTransposed(const PairJob& job) {
    HWY_DYNAMIC_DISPATCH(convertTransposed)(job);
}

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
