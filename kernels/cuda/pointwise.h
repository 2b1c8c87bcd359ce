#pragma once

#include "kernels/cuda/team.h"

namespace genscope::kernels::cuda {

/// A team for each group of each vector.
template <int Lanes>
struct NormGrid {
    static constexpr int kLanes = Lanes;

    AddAndNormJob job;

    int64_t teams() const { return job.count * job.groups; }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t vector = index / job.groups;
        const int64_t width = job.width / job.groups;
        const int64_t first = index % job.groups * width;
        const auto meanOf = [&](auto term) {
            const auto share = [&](int lane) {
                float sum = 0;
                for (int64_t at = first + lane; at < first + width; at += kLanes) sum += term(at);
                return sum;
            };
            return sumOver(team, share) / static_cast<float>(width);
        };
        const bool adds = job.addend.isGiven();
        const AnyPointer x = adds ? job.sum[vector] : job.x[vector];
        const float firstMean = meanOf([&](int64_t at) {
            const float value = adds ? x.set(at, job.x[vector][at] + job.addend[vector][at]) : x[at];
            return job.bias != nullptr ? value : value * value;
        });
        const float centre = job.bias != nullptr ? firstMean : 0;
        const float variance =
            job.bias != nullptr ? meanOf([&](int64_t at) { return (x[at] - centre) * (x[at] - centre); }) : firstMean;
        const float factor = 1 / sqrtf(variance + job.epsilon);
        team.each([&](int lane) {
            for (int64_t at = first + lane; at < first + width; at += kLanes) {
                const float scaled = (x[at] - centre) * factor * job.weight[at];
                job.out[vector].set(at, job.bias != nullptr ? scaled + job.bias[at] : scaled);
            }
        });
    }
};

GENSCOPE_HOST_DEVICE inline float follow(Curve curve, float x) {
    const float positive = x < 0 ? 0 : x;  // a NaN stays one
    switch (curve) {
        case Curve::Silu: return x / (1 + expf(-x));
        case Curve::Gelu: return 0.5F * x * (1 + erff(x * 0.70710678F));
        case Curve::GeluTanh: return 0.5F * x * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
        case Curve::Relu: return positive;
        case Curve::ReluSquared: return positive * positive;
        case Curve::Tanh: return tanhf(x);
    }
    return x;
}

/// A lane for each value.
struct ActivationGrid {
    static constexpr int kLanes = 256;

    ActivationJob job;

    int64_t teams() const { return job.count * ceilDiv(job.width, kLanes); }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t stretches = ceilDiv(job.width, kLanes);
        const int64_t vector = index / stretches;
        const AnyPointer x = job.x[vector];
        team.each([&](int lane) {
            const int64_t at = index % stretches * kLanes + lane;
            if (at >= job.width) return;
            x.set(at, job.y.isGiven() ? x[at] * follow(job.curve, job.y[vector][at]) : follow(job.curve, x[at]));
        });
    }
};

/// A team for each position.
struct PaddingGrid {
    static constexpr int kLanes = 256;

    PaddingJob job;

    int64_t teams() const { return job.rows * job.fed; }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t position) const {
        if (job.mask.shows(position / job.fed, position % job.fed)) return;
        team.each([&](int lane) {
            for (int64_t at = lane; at < job.width; at += kLanes) job.x[position].set(at, 0);
        });
    }
};

/// A warp for each head of each position, the queries' first. A key's warp also moves its value.
struct RotationGrid {
    static constexpr int kLanes = kWarpSize;

    RotateAndStoreJob job;

    int64_t teams() const { return job.count * (job.queryHeads + job.keyHeads); }

    GENSCOPE_HOST_DEVICE float angleOf(int64_t position, int64_t pair) const {
        float angle = 0;
        for (int64_t axis = 0; axis < job.axes; ++axis) {
            angle += static_cast<float>(job.positions[axis * job.count + position]) *
                     job.frequencies[axis * job.half + pair];
        }
        return angle;
    }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t position = index / (job.queryHeads + job.keyHeads);
        const int64_t ofAll = index % (job.queryHeads + job.keyHeads);
        const bool isKey = ofAll >= job.queryHeads;
        const int64_t head = isKey ? ofAll - job.queryHeads : ofAll;
        const int64_t width = 2 * job.half;
        const auto slotIn = [&](const KvView& cache) { return cache.of(position / job.fed, head)[position % job.fed]; };
        const AnyPointer from = (isKey ? job.keys : job.queries)[position] + head * width;
        const AnyPointer to = isKey ? slotIn(job.keysTo) : from;
        team.each([&](int lane) {
            for (int64_t pair = lane; pair < job.half; pair += kLanes) {
                const float angle = angleOf(position, pair);
                const float cos = cosf(angle) * job.scale;
                const float sin = sinf(angle) * job.scale;
                const float low = from[pair];
                const float high = from[pair + job.half];
                to.set(pair, low * cos - high * sin);
                to.set(pair + job.half, high * cos + low * sin);
            }
            if (!isKey || !job.values.isGiven()) return;
            for (int64_t at = lane; at < width; at += kLanes)
                slotIn(job.valuesTo).set(at, job.values[position][head * width + at]);
        });
    }
};

}  // namespace genscope::kernels::cuda
