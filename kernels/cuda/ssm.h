#pragma once

#include "kernels/cuda/team.h"

namespace genscope::kernels::cuda {

/// A lane for each channel of each position. The last position's lanes also write the next window.
template <typename T>
struct ConvolutionGrid {
    static constexpr int kLanes = kWarpSize;

    ConvolutionJob<T> job;

    int64_t teams() const { return ceilDiv(job.rows * job.fed * job.channels, kWarpSize); }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        team.each([&](int lane) {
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
    static constexpr int kLanes = kWarpSize;

    struct State {
        float values[kMostStatePerLane];  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
    };

    ScanJob<T> job;

    int64_t teams() const { return job.rows * job.heads * job.headDim; }

    template <typename Use>
    GENSCOPE_HOST_DEVICE void forValues(State& state, int lane, Use use) const {
        for (int part = 0; part < kMostStatePerLane; ++part) {
            const int at = part * kWarpSize + lane;
            if (at < job.stateSize) use(state.values[part], at);
        }
    }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t row = index / (job.heads * job.headDim);
        const int64_t channel = index % (job.heads * job.headDim);
        const int64_t head = channel / job.headDim;
        const int64_t column = head / (job.heads / job.groups) * job.stateSize;
        typename Team::template Own<State> states{};
        team.each([&](int lane) {
            forValues(states[lane], lane,
                      [&](float& value, int at) { value = job.stateBefore[index * job.stateSize + at]; });
        });
        for (int64_t position = row * job.fed; position < (row + 1) * job.fed; ++position) {
            const float x = toFloat(job.x[position][channel]);
            const float step = stepOf(job, position, head);
            const float headDecay = job.ratePerState ? 0 : expf(step * job.decayRate[head]);
            const float total = sumOver(team, [&](int lane) {
                float sum = 0;
                forValues(states[lane], lane, [&](float& value, int at) {
                    const float decay =
                        job.ratePerState ? expf(step * job.decayRate[head * job.stateSize + at]) : headDecay;
                    value = value * decay + x * step * toFloat(job.b[position][column + at]);
                    sum += value * toFloat(job.c[position][column + at]);
                });
                return sum;
            });
            team.each([&](int lane) {
                if (lane == 0) assign(job.out[position][channel], total + x * job.skip[head]);
            });
        }
        team.each([&](int lane) {
            forValues(states[lane], lane,
                      [&](float& value, int at) { job.stateAfter[index * job.stateSize + at] = value; });
        });
    }
};

}  // namespace genscope::kernels::cuda
