#pragma once

#include <type_traits>

#include "kernels/scalar.h"

/// The CUDA kernels, written once for host and device. A grid says how many warps it needs, and what one of them does.
/// It sees its warp's lanes only through `each`, `sum` and `Own`, so the host can run the same code by looping over
/// them.
namespace genscope::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerBlock = 4;

/// With more vectors than this, widening tiles of weights for cuBLAS is the better way.
inline constexpr int64_t kMostVectors = 8;
inline constexpr int kMostStatePerLane = 8;

template <typename Grid>
int64_t blocksOf(const Grid& grid) {
    return ceilDiv(grid.warps(), kWarpsPerBlock);
}

template <typename Grid, typename Warp>
GENSCOPE_HOST_DEVICE void runWarp(const Grid& grid, const Warp& warp, int64_t block, int warpInBlock) {
    const int64_t index = block * kWarpsPerBlock + warpInBlock;
    if (index < grid.warps()) grid.run(warp, index);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for device code

/// A warp for each output of each vector. Weights are widened in registers, so 8-bit ones cost a byte each.
template <typename T, typename W>
struct LinearGrid {
    static constexpr int kRun = 8;

    /// One wide load.
    template <typename E>
    struct alignas(kRun * sizeof(E)) Run {
        E values[kRun];
    };

    LinearJob<T> job;

    GENSCOPE_HOST_DEVICE int64_t warps() const { return job.outputs * job.count; }

    template <typename E>
    GENSCOPE_HOST_DEVICE static bool isAligned(const E* data) {
        return reinterpret_cast<std::uintptr_t>(data) % sizeof(Run<E>) == 0;
    }

    template <typename Warp>
    GENSCOPE_HOST_DEVICE void run(const Warp& warp, int64_t index) const {
        const int64_t output = index / job.count;
        const int64_t step = job.transposed ? job.weightStride : 1;
        const W* weights = static_cast<const W*>(job.weight) + output * (job.transposed ? 1 : job.weightStride);
        const T* x = job.x[index % job.count];
        const int64_t runs = step == 1 && isAligned(weights) && isAligned(x) ? job.inputs / kRun : 0;
        const float total = warp.sum([&](int lane) {
            float sum = 0;
            for (int64_t at = lane; at < runs; at += kWarpSize) {
                const Run<W> stored = reinterpret_cast<const Run<W>*>(weights)[at];
                const Run<T> inputs = reinterpret_cast<const Run<T>*>(x)[at];
                for (int k = 0; k < kRun; ++k) sum += toFloat(stored.values[k]) * toFloat(inputs.values[k]);
            }
            for (int64_t k = runs * kRun + lane; k < job.inputs; k += kWarpSize)
                sum += toFloat(weights[k * step]) * toFloat(x[k]);
            return sum;
        });
        warp.each([&](int lane) {
            if (lane != 0) return;
            assign(job.out[index % job.count][output],
                   total * job.scale + (job.bias != nullptr ? job.bias[output] : 0));
        });
    }
};

/// A lane for each channel of each position. The last position's lanes also write the next window.
template <typename T>
struct ConvolutionGrid {
    ConvolutionJob<T> job;

    GENSCOPE_HOST_DEVICE int64_t warps() const { return ceilDiv(job.rows * job.fed * job.channels, kWarpSize); }

    template <typename Warp>
    GENSCOPE_HOST_DEVICE void run(const Warp& warp, int64_t index) const {
        warp.each([&](int lane) {
            const int64_t position = (index * kWarpSize + lane) / job.channels;
            const int64_t channel = (index * kWarpSize + lane) % job.channels;
            const int64_t row = position / job.fed;
            const int64_t place = position % job.fed;
            if (row >= job.rows) return;
            float sum = job.bias != nullptr ? job.bias[channel] : 0;
            for (int64_t tap = 0; tap < job.taps; ++tap) {
                const T input = job.input(row, place + tap - (job.taps - 1))[channel];
                sum += toFloat(input) * job.weight[channel * job.taps + tap];
                if (tap > 0 && place == job.fed - 1)
                    job.windowAfter[(row * (job.taps - 1) + tap - 1) * job.channels + channel] = input;
            }
            assign(job.out[position][channel], sum);
        });
    }
};

/// A warp for each channel of each row. Its state stays in the lanes' registers for all the positions fed, so one
/// kernel is both the update and the scan.
template <typename T>
struct ScanGrid {
    struct State {
        float values[kMostStatePerLane];
    };

    ScanJob<T> job;

    GENSCOPE_HOST_DEVICE int64_t warps() const { return job.rows * job.heads * job.headDim; }

    template <typename Use>
    GENSCOPE_HOST_DEVICE void forValues(State& state, int lane, Use use) const {
        for (int part = 0; part < kMostStatePerLane; ++part) {
            const int at = part * kWarpSize + lane;
            if (at < job.stateSize) use(state.values[part], at);
        }
    }

    template <typename Warp>
    GENSCOPE_HOST_DEVICE void run(const Warp& warp, int64_t index) const {
        const int64_t row = index / (job.heads * job.headDim);
        const int64_t channel = index % (job.heads * job.headDim);
        const int64_t head = channel / job.headDim;
        const int64_t column = head / (job.heads / job.groups) * job.stateSize;
        typename Warp::template Own<State> states{};
        warp.each([&](int lane) {
            forValues(states[lane], lane,
                      [&](float& value, int at) { value = job.stateBefore[index * job.stateSize + at]; });
        });
        for (int64_t position = row * job.fed; position < (row + 1) * job.fed; ++position) {
            const float x = toFloat(job.x[position][channel]);
            const float step = stepOf(job, position, head);
            const float headDecay = job.ratePerState ? 0 : expf(step * job.decayRate[head]);
            const float total = warp.sum([&](int lane) {
                float sum = 0;
                forValues(states[lane], lane, [&](float& value, int at) {
                    const float decay =
                        job.ratePerState ? expf(step * job.decayRate[head * job.stateSize + at]) : headDecay;
                    value = value * decay + x * step * toFloat(job.b[position][column + at]);
                    sum += value * toFloat(job.c[position][column + at]);
                });
                return sum;
            });
            warp.each([&](int lane) {
                if (lane == 0) assign(job.out[position][channel], total + x * job.skip[head]);
            });
        }
        warp.each([&](int lane) {
            forValues(states[lane], lane,
                      [&](float& value, int at) { job.stateAfter[index * job.stateSize + at] = value; });
        });
    }
};

// NOLINTEND(modernize-avoid-c-arrays)

/// Calls `use` with the grid that does a job.
template <typename T, typename Use>
void withGrid(const LinearJob<T>& job, Use use) {
    withElements(job.element, job.weight, [&](const auto* weight) {
        use(LinearGrid<T, std::remove_const_t<std::remove_pointer_t<decltype(weight)>>>{job});
    });
}

template <typename T, typename Use>
void withGrid(const ConvolutionJob<T>& job, Use use) {
    use(ConvolutionGrid<T>{job});
}

template <typename T, typename Use>
void withGrid(const ScanJob<T>& job, Use use) {
    use(ScanGrid<T>{job});
}

}  // namespace genscope::kernels::cuda
