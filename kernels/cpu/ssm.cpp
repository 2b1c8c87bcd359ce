#define HWY_TARGET_INCLUDE "kernels/cpu/ssm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/panels.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChannelBlock = 256;

template <typename T>
void convolveBlock(const ConvolutionJob<T>& job, int64_t row, int64_t first, int64_t width) {
    const Vectors<float> taps{scratch(Scratch::Task, (job.taps + 1) * kChannelBlock), kChannelBlock};
    float* sums = taps[job.taps];
    transpose(Vectors<const float>{job.weight + first * job.taps, job.taps}, width, job.taps, taps);
    for (int64_t index = 0; index < job.fed; ++index) {
        for (int64_t tap = 0; tap < job.taps; ++tap) {
            const T* x = job.input(row, index + tap - (job.taps - 1)) + first;
            const float* sofar = tap > 0 ? sums : job.bias != nullptr ? job.bias + first : nullptr;
            for (int64_t at = 0; at < width; at += kLanes) {
                const V sum = sofar != nullptr ? load(sofar + at, width - at) : all(0);
                store(hn::MulAdd(load(x + at, width - at), load(taps[tap] + at, width - at), sum), sums + at);
            }
        }
        convertValues(sums, width, job.out[row * job.fed + index] + first);
    }
    for (int64_t kept = 0; kept < job.taps - 1; ++kept) {
        std::copy_n(job.input(row, job.fed + kept - (job.taps - 1)) + first, width,
                    job.windowAfter + (row * (job.taps - 1) + kept) * job.channels + first);
    }
}

template <typename T>
void convolveAll(const ConvolutionJob<T>& job) {
    const int64_t blocks = ceilDiv(job.channels, kChannelBlock);
    inParallel(job.rows * blocks, job.fed * job.taps * kChannelBlock, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t item = begin; item < end; ++item) {
            const int64_t first = item % blocks * kChannelBlock;
            convolveBlock(job, item / blocks, first, std::min(kChannelBlock, job.channels - first));
        }
    });
}

void convolve(const OfAnyType<ConvolutionJob>& job) {
    std::visit([](const auto& typed) HWY_ATTR { convolveAll(typed); }, job);
}

/// Positions scanned while a stretch of the state stays in registers, and their B and C in the first cache.
constexpr int64_t kChunk = 16;

/// One channel of one head, over one chunk.
struct Chunk {
    int64_t length, headSize;
    Vectors<float> b, c;
    const float* rates;  // if each of the state's values has its own
    const float* before;
    float* after;
    std::array<float, kChunk> steps, decays, drives;
    std::array<V, kChunk> sums;
};

/// Advances kVectors vectors of the state from `at`. A single vector may be cut short by `count`.
template <int64_t kVectors, bool kRatePerState>
HWY_INLINE void advance(Chunk& chunk, int64_t at, int64_t count = kLanes) {
    std::array<V, kVectors> state;
    GENSCOPE_UNROLLED
    for (int64_t part = 0; part < kVectors; ++part) {
        if (part * kLanes % 16 == 0) {
            hwy::Prefetch(chunk.before + at + part * kLanes + 512);
            hwy::Prefetch(chunk.after + at + part * kLanes + 512);
            __builtin_prefetch(chunk.before + at + part * kLanes + chunk.headSize, 0, 2);
        }
        state[part] = load(chunk.before + at + part * kLanes, count);
    }
    for (int64_t t = 0; t < chunk.length; ++t) {
        const V drive = all(chunk.drives[t]);
        const V decay =
            kRatePerState ? exponential(all(chunk.steps[t]) * load(chunk.rates + at, count)) : all(chunk.decays[t]);
        std::array<V, 2> sums{at == 0 ? all(0) : chunk.sums[t], all(0)};
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) {
            state[part] = hn::MulAdd(state[part], decay, drive * load(chunk.b[t] + at + part * kLanes, count));
            sums[part % 2] = hn::MulAdd(state[part], load(chunk.c[t] + at + part * kLanes, count), sums[part % 2]);
        }
        chunk.sums[t] = sums[0] + sums[1];
    }
    GENSCOPE_UNROLLED
    for (int64_t part = 0; part < kVectors; ++part) store(state[part], chunk.after + at + part * kLanes, count);
}

HWY_INLINE void advanceChannel(Chunk& chunk, int64_t size) {
    int64_t at = 0;
    if (chunk.rates != nullptr) {
        for (; at < size; at += kLanes) advance<1, true>(chunk, at, size - at);
        return;
    }
    for (; at + 8 * kLanes <= size; at += 8 * kLanes) advance<8, false>(chunk, at);
    for (; at + 4 * kLanes <= size; at += 4 * kLanes) advance<4, false>(chunk, at);
    for (; at < size; at += kLanes) advance<1, false>(chunk, at, size - at);
}

/// `b` and `c` are those of the head's group, from position `first` of the row.
template <typename T>
void scanHead(const ScanJob<T>& job, int64_t row, int64_t head, int64_t first, Chunk& chunk) {
    const int64_t position = row * job.fed + first;
    chunk.rates = job.ratePerState ? job.decayRate + head * job.stateSize : nullptr;
    for (int64_t t = 0; t < chunk.length; ++t) {
        chunk.steps[t] = stepOf(job, position + t, head);
        if (!job.ratePerState) chunk.decays[t] = std::exp(chunk.steps[t] * job.decayRate[head]);
    }
    for (int64_t channel = head * job.headDim; channel < (head + 1) * job.headDim; ++channel) {
        const int64_t offset = (row * job.heads * job.headDim + channel) * job.stateSize;
        chunk.before = (first == 0 ? job.stateBefore : job.stateAfter) + offset;
        chunk.after = job.stateAfter + offset;
        std::array<float, kChunk> inputs;
        for (int64_t t = 0; t < chunk.length; ++t) {
            inputs[t] = toFloat(job.x[position + t][channel]);
            chunk.drives[t] = inputs[t] * chunk.steps[t];
        }
        advanceChannel(chunk, job.stateSize);
        for (int64_t t = 0; t < chunk.length; ++t)
            assign(job.out[position + t][channel], sumOf(chunk.sums[t]) + inputs[t] * job.skip[head]);
    }
}

template <typename T>
void scanAll(const ScanJob<T>& job, Summary* heads) {
    const SummaryJob change{job.stateAfter, job.stateBefore, job.rows * job.heads, job.headDim * job.stateSize,
                            job.heads};
    const int64_t cost = 4 * job.fed * job.headDim * job.stateSize;
    const int64_t headsOfGroup = job.heads / job.groups;
    inParallel(job.rows * job.heads, cost, [&](int64_t begin, int64_t end) HWY_ATTR {
        Chunk chunk;
        chunk.headSize = change.width;
        chunk.b = {scratch(Scratch::Task, 2 * kChunk * job.stateSize), job.stateSize};
        chunk.c = {chunk.b[kChunk], job.stateSize};
        for (int64_t first = 0; first < job.fed; first += kChunk) {
            chunk.length = std::min(kChunk, job.fed - first);
            for (int64_t item = begin; item < end; ++item) {
                const int64_t row = item / job.heads;
                const int64_t head = item % job.heads;
                const int64_t column = head / headsOfGroup * job.stateSize;
                const bool isNewGroup = item == begin || head % headsOfGroup == 0;
                for (int64_t t = 0; t < chunk.length && isNewGroup; ++t) {
                    convertValues(job.b[row * job.fed + first + t] + column, job.stateSize, chunk.b[t]);
                    convertValues(job.c[row * job.fed + first + t] + column, job.stateSize, chunk.c[t]);
                }
                scanHead(job, row, head, first, chunk);
                if (heads != nullptr && first + kChunk >= job.fed) summarizeSome(change, item, item + 1, heads);
            }
        }
    });
}

void scan(const OfAnyType<ScanJob>& job, Summary* heads) {
    std::visit([&](const auto& typed) HWY_ATTR { scanAll(typed, heads); }, job);
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(convolve);
HWY_EXPORT(scan);

void convolve(const OfAnyType<ConvolutionJob>& job) {
    HWY_DYNAMIC_DISPATCH(convolve)(job);
}

void scan(const OfAnyType<ScanJob>& job, Summary* heads) {
    HWY_DYNAMIC_DISPATCH(scan)(job, heads);
}

}  // namespace genscope::kernels::cpu
#endif
