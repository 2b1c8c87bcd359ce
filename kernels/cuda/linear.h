#pragma once

#include "kernels/cuda/team.h"

namespace genscope::kernels::cuda {

/// A warp for each output of each vector. Weights are widened in registers, so 8-bit ones cost a byte each.
template <typename T, typename W>
struct LinearGrid {
    static constexpr int kLanes = kWarpSize;

    LinearJob<T> job;

    int64_t teams() const { return job.outputs * job.count; }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t output = index / job.count;
        const int64_t step = job.transposed ? job.weightStride : 1;
        const W* weights = static_cast<const W*>(job.weight) + output * (job.transposed ? 1 : job.weightStride);
        const T* x = job.x[index % job.count];
        const int64_t packs = step == 1 && isAligned(weights) && isAligned(x) ? job.inputs / kPack : 0;
        const float total = sumOver(team, [&](int lane) {
            float sum = 0;
            for (int64_t at = lane; at < packs; at += kWarpSize) {
                const Pack<W> stored = reinterpret_cast<const Pack<W>*>(weights)[at];
                const Pack<T> inputs = reinterpret_cast<const Pack<T>*>(x)[at];
                for (int k = 0; k < kPack; ++k) sum += toFloat(stored.values[k]) * toFloat(inputs.values[k]);
            }
            for (int64_t k = packs * kPack + lane; k < job.inputs; k += kWarpSize)
                sum += toFloat(weights[k * step]) * toFloat(x[k]);
            return sum;
        });
        team.each([&](int lane) {
            if (lane != 0) return;
            assign(job.out[index % job.count][output],
                   total * job.scale + (job.bias != nullptr ? job.bias[output] : 0));
        });
    }
};

}  // namespace genscope::kernels::cuda
