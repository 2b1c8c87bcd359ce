#pragma once

#include "kernels/cuda/packs.h"

namespace genscope::kernels::cuda {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for device code

/// A warp for each output and each bunch of vectors, so that a bunch reads and widens a weight once. That is done in
/// registers, so 8-bit weights cost a byte each.
template <typename T, typename W, int Bunch>
struct LinearGrid {
    static constexpr int kLanes = kWarpSize;
    static constexpr int kAhead = sizeof(W) == 4 ? 2 : 4;  // loads that a lane has under way, to hide their latency

    LinearJob<T> job;

    GENSCOPE_HOST_DEVICE int64_t bunches() const { return Bunch == 1 ? 1 : ceilDiv(job.count, Bunch); }
    int64_t teams() const { return job.outputs * bunches(); }

    /// Takes `Count` packs at a time while there are as many, and gives the lane's next pack.
    template <int Count>
    GENSCOPE_HOST_DEVICE static int addPacks(const W* weights, const T* const (&x)[Bunch], int at, int packs,
                                             float (&sums)[Bunch]) {
        for (; at + (Count - 1) * kLanes < packs; at += Count * kLanes) {
            Pack<W> stored[Count];
            GENSCOPE_UNROLL
            for (int each = 0; each < Count; ++each) stored[each] = Pack<W>::at(weights, at + each * kLanes);
            GENSCOPE_UNROLL
            for (int each = 0; each < Count; ++each) {
                const Floats wide = stored[each].widened();
                GENSCOPE_UNROLL
                for (int vector = 0; vector < Bunch; ++vector)
                    sums[vector] =
                        plusProduct(sums[vector], wide, Pack<T>::at(x[vector], at + each * kLanes).widened());
            }
        }
        return at;
    }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t output = index / bunches();
        const int64_t first = index % bunches() * Bunch;
        const int64_t step = job.transposed ? job.weightStride : 1;
        const W* weights = static_cast<const W*>(job.weight) + output * (job.transposed ? 1 : job.weightStride);
        bool isPacked = step == 1 && isAligned(weights);
        const T* x[Bunch];
        GENSCOPE_UNROLL
        for (int vector = 0; vector < Bunch; ++vector) {
            // A short bunch does its last vector again, which spares the loops a test.
            x[vector] = job.x[lesser(first + vector, job.count - 1)];
            isPacked = isPacked && isAligned(x[vector]);
        }
        const int packs = isPacked ? static_cast<int>(job.inputs / kPack) : 0;
        struct Sums {
            float values[Bunch];
        };
        typename Team::template Own<Sums> own{};
        team.each([&](int lane) {
            float(&sums)[Bunch] = own[lane].values;
            addPacks<1>(weights, x, addPacks<kAhead>(weights, x, lane, packs, sums), packs, sums);
            for (int64_t k = int64_t{packs} * kPack + lane; k < job.inputs; k += kLanes) {
                GENSCOPE_UNROLL
                for (int vector = 0; vector < Bunch; ++vector)
                    sums[vector] += toFloat(weights[k * step]) * toFloat(x[vector][k]);
            }
        });
        GENSCOPE_UNROLL
        for (int vector = 0; vector < Bunch; ++vector) {
            const float total = sumOver(team, [&](int lane) { return own[lane].values[vector]; });
            team.each([&](int lane) {
                if (lane != 0 || first + vector >= job.count) return;
                assign(job.out[first + vector][output],
                       total * job.scale + (job.bias != nullptr ? job.bias[output] : 0));
            });
        }
    }
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace genscope::kernels::cuda
