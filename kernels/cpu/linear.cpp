#define HWY_TARGET_INCLUDE "kernels/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/widen.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

using Job = LinearJob<float>;

/// Below this many vectors the weights' trip from memory is the cost, and above it the arithmetic.
constexpr int64_t kFewVectors = kLanes;
/// Rows of weights that are read side by side.
constexpr int64_t kStreams = 4;
/// The hardware's prefetcher stops at each page's end, and a mapped file's pages are small.
constexpr int64_t kPrefetchBytes = 1024;

template <typename W>
HWY_INLINE void prefetchAhead(const W* at) {
    hwy::Prefetch(reinterpret_cast<const char*>(at) + kPrefetchBytes);
}

template <typename W>
HWY_INLINE float finished(const Job& job, int64_t output, float sum) {
    return sum * (job.scale * kWidenedUnit<W>)+(job.bias != nullptr ? job.bias[output] : 0);
}

/// Each stream walks its own quarter of the outputs, so it reads one unbroken stretch of memory.
template <typename W>
void dotOutputs(const Job& job, Vectors<const W> weight, int64_t begin, int64_t end) {
    const int64_t quarter = ceilDiv(end - begin, kStreams);
    for (int64_t first = begin; first < begin + quarter; ++first) {
        for (int64_t vector = 0; vector < job.count; ++vector) {
            const float* x = job.x[vector];
            std::array<const W*, kStreams> rows;
            std::array<V, kStreams> low, high;
            GENSCOPE_UNROLLED
            for (int64_t stream = 0; stream < kStreams; ++stream) {
                rows[stream] = weight[std::min(first + stream * quarter, end - 1)];
                low[stream] = high[stream] = all(0);
            }
            int64_t k = 0;
            for (; k + kPanel <= job.inputs; k += kPanel) {
                const Pair inputs = widen(x + k);
                GENSCOPE_UNROLLED
                for (int64_t stream = 0; stream < kStreams; ++stream) {
                    prefetchAhead(rows[stream] + k);
                    const Pair weights = widen(rows[stream] + k);
                    low[stream] = hn::MulAdd(weights.low, inputs.low, low[stream]);
                    high[stream] = hn::MulAdd(weights.high, inputs.high, high[stream]);
                }
            }
            GENSCOPE_UNROLLED
            for (int64_t stream = 0; stream < kStreams; ++stream) {
                float sum = sumOf(low[stream] + high[stream]);
                for (int64_t rest = k; rest < job.inputs; ++rest) sum += widenOne(rows[stream][rest]) * x[rest];
                const int64_t output = std::min(first + stream * quarter, end - 1);
                job.out[vector][output] = finished<W>(job, output, sum);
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
    for (; column + kPanel <= width; column += kPanel) {
        Pair sum = widen(sums + column);
        GENSCOPE_UNROLLED
        for (int64_t row = 0; row < kRows; ++row) {
            prefetchAhead(weight[first + row * gap] + column);
            const Pair weights = widen(weight[first + row * gap] + column);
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
void multiplyTransposed(const Job& job, Vectors<const W> weight) {
    const int64_t slices = std::clamp<int64_t>(job.inputs / 96, 1, 16);
    const int64_t stride = ceilDiv(job.outputs, kPanel) * kPanel;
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
                    addRows<kStreams>(weight, job.x[vector], row, quarter, job.outputs, own[vector]);
            }
            for (int64_t row = first + kStreams * quarter; row < last; ++row) {
                for (int64_t vector = 0; vector < job.count; ++vector)
                    addRows<1>(weight, job.x[vector], row, 1, job.outputs, own[vector]);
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

// With many vectors, they are packed as the lanes of panels, and blocks of weights are widened once for all of them.
// A panel's stretch of kDepth fits the first cache, and a block with its sums the second.
constexpr int64_t kBatch = 512;
constexpr int64_t kBlockOutputs = 96;
constexpr int64_t kDepth = 4096 / kPanel;

void widenBlock(const Job& job, int64_t output, int64_t outputs, int64_t input, int64_t depth, float* block) {
    withElements(job.element, job.weight, [&](const auto* weight) HWY_ATTR {
        const auto* first = weight + (job.transposed ? input * job.weightStride + output  //
                                                     : output * job.weightStride + input);
        const int64_t width = job.transposed ? outputs : depth;
        for (int64_t row = 0; row < (job.transposed ? depth : outputs); ++row) {
            for (int64_t at = 0; at < width; at += 64 / sizeof *first)
                hwy::Prefetch(first + (row + 4) * job.weightStride + at);
            widenAll(first + row * job.weightStride, width, block + row * (job.transposed ? kBlockOutputs : kDepth));
        }
    });
}

void multiplyBlock(const Job& job, Vectors<float> panels, int64_t output, int64_t outputs) {
    const int64_t panelCount = ceilDiv(job.count, kPanel);
    float* block = scratch(Scratch::Task, kBlockOutputs * (kDepth + kBatch));
    const Vectors<float> sums{block + kBlockOutputs * kDepth, kBlockOutputs * kPanel};
    const int64_t evenDepth = ceilDiv(ceilDiv(job.inputs, ceilDiv(job.inputs, kDepth)), kPanel) * kPanel;
    for (int64_t input = 0; input < job.inputs; input += evenDepth) {
        const int64_t depth = std::min(evenDepth, job.inputs - input);
        widenBlock(job, output, outputs, input, depth, block);
        for (int64_t panel = 0; panel < panelCount; ++panel) {
            const float* lanes = panels[panel] + input * kPanel;
            if (job.transposed) {
                multiplyPanel({block, outputs, depth, 1, kBlockOutputs}, lanes, sums[panel], input > 0);
            } else {
                multiplyPanel({block, outputs, depth, kDepth, 1}, lanes, sums[panel], input > 0);
            }
        }
    }
    const V scale = all(job.scale * (job.element == Element::Float8E4M3 ? kWidenedUnit<Float8E4M3> : 1));
    for (int64_t panel = 0; panel < panelCount; ++panel) {
        for (int64_t at = 0; at < outputs * kPanel; at += kLanes) {
            const V bias = all(job.bias != nullptr ? job.bias[output + at / kPanel] : 0);
            store(hn::MulAdd(load(sums[panel] + at), scale, bias), sums[panel] + at);
        }
        transpose({sums[panel], kPanel}, outputs, std::min(kPanel, job.count - panel * kPanel),
                  {job.out[panel * kPanel] + output, job.out.stride});
    }
}

void multiplyBatch(const Job& job) {
    const int64_t panelCount = ceilDiv(job.count, kPanel);
    const Vectors<float> panels{scratch(Scratch::Job, panelCount * kPanel * job.inputs), kPanel * job.inputs};
    inParallel(panelCount, panels.stride, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t panel = begin; panel < end; ++panel) {
            packPanel({job.x[panel * kPanel], job.x.stride}, std::min(kPanel, job.count - panel * kPanel), job.inputs,
                      panels[panel]);
        }
    });
    constexpr int64_t kGrain = kBlockOutputs / 2;
    inParallel(ceilDiv(job.outputs, kGrain), panelCount * job.inputs * kGrain / 4,
               [&](int64_t begin, int64_t end) HWY_ATTR {
                   const int64_t last = std::min(end * kGrain, job.outputs);
                   for (int64_t output = begin * kGrain; output < last; output += kBlockOutputs)
                       multiplyBlock(job, panels, output, std::min(kBlockOutputs, last - output));
               });
}

void linear(const Job& job) {
    if (job.count >= kFewVectors) {
        for (int64_t first = 0; first < job.count; first += kBatch) {
            Job batch = job;
            batch.x.data = job.x[first];
            batch.out.data = job.out[first];
            batch.count = std::min(kBatch, job.count - first);
            multiplyBatch(batch);
        }
        return;
    }
    withElements(job.element, job.weight, [&]<typename W>(const W* data) HWY_ATTR {
        const Vectors<const W> weight{data, job.weightStride};
        if (job.transposed) return multiplyTransposed(job, weight);
        inParallel(job.outputs, job.inputs,
                   [&](int64_t begin, int64_t end) HWY_ATTR { dotOutputs(job, weight, begin, end); });
    });
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(linear);

void linear(const LinearJob<float>& job) {
    HWY_DYNAMIC_DISPATCH(linear)(job);
}

}  // namespace genscope::kernels::cpu
#endif
