#define HWY_TARGET_INCLUDE "kernels/cpu/linear_streaming.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/linear.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/read_ahead.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Values of a row that are read at once.
constexpr int64_t kStride = 2 * kLanes;
/// The hardware's prefetcher stops at each page's end, and a mapped file's pages are small.
/// Twice as far makes a step a tenth slower on an Ice Lake.
constexpr int64_t kPrefetchBytes = 1536;

/// Into the L2 cache: asking for the L1 is slower on a Zen 5, and no faster on an Ice Lake.
template <typename W>
HWY_INLINE void prefetchAhead(const W* at) {
    GENSCOPE_UNROLLED
    for (int64_t value = 0; value < kStride; value += kLine<W>)
        __builtin_prefetch(reinterpret_cast<const char*>(at + value) + kPrefetchBytes, 0, 2);
}

/// The outputs from `begin` to `end` of each quarter. So a stream reads one unbroken stretch of memory, from one task
/// to the next.
template <typename F, typename W>
void dotOutputs(const Product& job, Vectors<const W> weight, int64_t begin, int64_t end) {
    const int64_t quarter = ceilDiv(job.outputs, kStreams);
    for (int64_t first = begin; first < end; ++first) {
        for (int64_t vector = 0; vector < job.count; ++vector) {
            const F* x = job.x.as<F>()[vector];
            std::array<const W*, kStreams> rows;
            std::array<V, kStreams> low, high;
            GENSCOPE_UNROLLED
            for (int64_t stream = 0; stream < kStreams; ++stream) {
                rows[stream] = weight[std::min(first + stream * quarter, job.outputs - 1)];
                low[stream] = high[stream] = all(0);
            }
            int64_t k = 0;
            for (; k + kStride <= job.inputs; k += kStride) {
                GENSCOPE_UNROLLED
                for (int64_t stream = 0; stream < kStreams; ++stream) {
                    prefetchAhead(rows[stream] + k);
                    if constexpr (kPerWord<F> == 2) {
                        low[stream] = multiplyAdd<F>(loadWords(Floats(), rows[stream] + k), loadWords(Floats(), x + k),
                                                     low[stream]);
                    } else {
                        const TwoVectors weights = loadTwo(rows[stream] + k);
                        low[stream] = hn::MulAdd(weights.low, load(x + k), low[stream]);
                        high[stream] = hn::MulAdd(weights.high, load(x + k + kLanes), high[stream]);
                    }
                }
            }
            GENSCOPE_UNROLLED
            for (int64_t stream = 0; stream < kStreams; ++stream) {
                float sum = sumOf(low[stream] + high[stream]);
                for (int64_t rest = k; rest < job.inputs; ++rest)
                    sum += widenOne(rows[stream][rest]) * toFloat(x[rest]);
                const int64_t output = first + stream * quarter;
                if (output >= job.outputs) break;
                const float bias = job.bias != nullptr ? job.bias[output] : 0;
                storeOne(sum * (job.scale * kWidenedUnit<W>)+bias, job.out[vector] + output);
            }
        }
    }
}

/// sums += the rows `first`, `first + gap` and so on, each times its input.
template <int64_t kRows, typename W>
HWY_INLINE void addRows(Vectors<const W> weight, const float* x, int64_t first, int64_t gap, int64_t width,
                        float* sums) {
    std::array<V, kRows> inputs;
    GENSCOPE_UNROLLED
    for (int64_t row = 0; row < kRows; ++row) inputs[row] = all(x[first + row * gap]);
    int64_t column = 0;
    for (; column + kStride <= width; column += kStride) {
        TwoVectors sum = loadTwo(sums + column);
        GENSCOPE_UNROLLED
        for (int64_t row = 0; row < kRows; ++row) {
            prefetchAhead(weight[first + row * gap] + column);
            const TwoVectors weights = loadTwo(weight[first + row * gap] + column);
            sum = {hn::MulAdd(weights.low, inputs[row], sum.low), hn::MulAdd(weights.high, inputs[row], sum.high)};
        }
        store(sum.low, sums + column);
        store(sum.high, sums + column + kLanes);
    }
    for (; column < width; ++column) {
        for (int64_t row = first; row < first + kRows * gap; row += gap)
            sums[column] += widenOne(weight[row][column]) * x[row];
    }
}

/// Threads share out the inputs, to read whole rows. The slices depend on the shape alone, and so does the rounding.
template <typename W>
void multiplyTransposed(const Product& job, Vectors<const W> weight) {
    const int64_t slices = std::clamp<int64_t>(job.inputs / 96, 1, 16);
    const int64_t stride = ceilDiv(job.outputs, kStride) * kStride;
    const Vectors<float> sums{scratch(Scratch::Job, slices * job.count * stride), stride};
    inParallel(slices, job.inputs / slices * job.outputs, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t slice = begin; slice < end; ++slice) {
            const int64_t first = slice * job.inputs / slices;
            const int64_t last = (slice + 1) * job.inputs / slices;
            const int64_t quarter = (last - first) / kStreams;
            const Vectors<float> own{sums[slice * job.count], stride};
            std::fill_n(own.data, job.count * stride, 0);
            for (int64_t row = first; row < first + quarter; ++row) {
                for (int64_t vector = 0; vector < job.count; ++vector)
                    addRows<kStreams>(weight, job.x.as<float>()[vector], row, quarter, job.outputs, own[vector]);
            }
            for (int64_t row = first + kStreams * quarter; row < last; ++row) {
                for (int64_t vector = 0; vector < job.count; ++vector)
                    addRows<1>(weight, job.x.as<float>()[vector], row, 1, job.outputs, own[vector]);
            }
        }
    });
    for (int64_t vector = 0; vector < job.count; ++vector) {
        for (int64_t column = 0; column < job.outputs; column += kLanes) {
            V sum = all(0);
            for (int64_t slice = 0; slice < slices; ++slice) sum += load(sums[slice * job.count + vector] + column);
            const V bias = job.bias != nullptr ? load(job.bias + column, job.outputs - column) : all(0);
            store(hn::MulAdd(sum, all(job.scale * kWidenedUnit<W>), bias), job.out[vector] + column,
                  job.outputs - column);
        }
    }
}

void multiplyStreaming(const Product& job) {
    withElements(job.element, job.weight, [&]<typename W>(const W* data) HWY_ATTR {
        const Vectors<const W> weight{data, job.weightStride};
        if (job.transposed) {
            noteReading(nullptr, 0);
            return multiplyTransposed(job, weight);
        }
        noteReading(data, ceilDiv(job.outputs, kStreams) * kStreams * job.weightStride * sizeof(W));
        inParallel(ceilDiv(job.outputs, kStreams), kStreams * job.inputs / 2, [&](int64_t begin, int64_t end) HWY_ATTR {
            if constexpr (std::is_same_v<W, BFloat16>) {
                if (job.isPaired()) return dotOutputs<PairedIfBuilt>(job, weight, begin, end);
            }
            dotOutputs<float>(job, weight, begin, end);
        });
    });
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(multiplyStreaming);

void multiplyStreaming(const Product& job) {
    HWY_DYNAMIC_DISPATCH(multiplyStreaming)(job);
}

}  // namespace genscope::kernels::cpu
#endif
