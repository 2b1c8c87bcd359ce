#pragma once

#include "kernels/cuda/packs.h"

/// Attention for a few queries. The keys are cut into parts, so that a long context keeps the whole GPU busy, and a
/// second launch sums the parts. Neither makes a dense mask or repeats a KV head.
namespace genscope::kernels::cuda {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for device code

/// So that scores which are all -inf give weights of 0, and not NaNs.
GENSCOPE_HOST_DEVICE inline float weightOf(float score, float greatest) {
    return expf(score - (greatest == -HUGE_VALF ? 0 : greatest));
}

/// A warp for each part of the keys, and each bunch of a query's heads that read one KV head. It takes 32 keys at a
/// time, with a running softmax. A lane scores one key. Then the lanes form crews, each of which spans a value with a
/// pack for each lane, and so weighs one value at a time.
template <typename T>
struct AttentionGrid {
    static constexpr int kLanes = kWarpSize;
    static constexpr int kBunch = 4;
    static constexpr int kAhead = 4;  // values that a crew reads at once, to hide their latency
    static_assert(kMostChannelsPerLane == kPack);

    AttentionPartsJob<T> job;

    GENSCOPE_HOST_DEVICE int64_t firstKvHead() const { return job.firstQueryHead / job.queriesPerKv; }
    GENSCOPE_HOST_DEVICE int64_t bunchesPerKv() const { return ceilDiv(job.queriesPerKv, kBunch); }
    GENSCOPE_HOST_DEVICE int64_t bunches() const {
        return (ceilDiv(job.firstQueryHead + job.heads, job.queriesPerKv) - firstKvHead()) * bunchesPerKv();
    }
    int64_t teams() const { return job.parts.queries * job.parts.count * bunches(); }

    GENSCOPE_HOST_DEVICE void score(const T* const (&queries)[kBunch], const T* key, float (&scores)[kBunch]) const {
        const int64_t width = job.headDim;
        const int packs =
            width % kPack == 0 && isAligned(key) && isAligned(queries[0]) ? static_cast<int>(width / kPack) : 0;
        GENSCOPE_UNROLL_BY_4
        for (int at = 0; at < packs; ++at) {
            const Floats stored = Pack<T>::at(key, at).widened();
            GENSCOPE_UNROLL
            for (int head = 0; head < kBunch; ++head)
                scores[head] = plusProduct(scores[head], stored, Pack<T>::at(queries[head], at).widened());
        }
        for (int64_t k = int64_t{packs} * kPack; k < width; ++k) {
            GENSCOPE_UNROLL
            for (int head = 0; head < kBunch; ++head) scores[head] += toFloat(key[k]) * toFloat(queries[head][k]);
        }
    }

    /// For a value that is not aligned, or ends within the pack.
    GENSCOPE_HOST_DEVICE Floats oneByOne(const T* value, int pack) const {
        Floats wide;
        GENSCOPE_UNROLL
        for (int k = 0; k < kPack; ++k)
            wide.values[k] = pack * kPack + k < job.headDim ? toFloat(value[pack * kPack + k]) : 0;
        return wide;
    }

    /// A crew of that many lanes weighs the values of the keys that those lanes scored. `read` gives zeros for one
    /// that is not seen, since it may hold a NaN.
    template <int Count, typename Team, typename Own, typename Read>
    GENSCOPE_HOST_DEVICE static void weigh(const Team& team, int lane, int crew, unsigned seen,
                                           const Own (&weights)[kBunch], Own (&sums)[kBunch][kPack], Read read) {
        for (int done = 0; done < crew; done += Count) {
            const int first = (lane & -crew) + done;
            Floats wide[Count];
            GENSCOPE_UNROLL
            for (int each = 0; each < Count; ++each)
                wide[each] = read(first + each, (seen >> (first + each) & 1U) != 0);
            GENSCOPE_UNROLL
            for (int each = 0; each < Count; ++each) {
                GENSCOPE_UNROLL
                for (int head = 0; head < kBunch; ++head) {
                    const float weight = team.ofLane(weights[head], first + each);
                    GENSCOPE_UNROLL
                    for (int k = 0; k < kPack; ++k) sums[head][k][lane] += weight * wide[each][k];
                }
            }
        }
    }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const int64_t bunch = index % bunches();
        const int64_t part = index / bunches() % job.parts.count;
        const int64_t query = index / bunches() / job.parts.count;
        const int64_t kvHead = firstKvHead() + bunch / bunchesPerKv();
        // A shard's heads may begin and end within a group.
        const int64_t groupBegin = kvHead * job.queriesPerKv - job.firstQueryHead;
        const int64_t firstHead = greater(groupBegin, 0) + bunch % bunchesPerKv() * kBunch;
        const int64_t heads = lesser(groupBegin + job.queriesPerKv, job.heads) - firstHead;
        if (heads <= 0) return;

        const T* queries[kBunch];
        float greatest[kBunch], total[kBunch];
        GENSCOPE_UNROLL
        for (int head = 0; head < kBunch; ++head) {
            // A short bunch does its last head again, which spares the loops a test.
            queries[head] = job.queries.template as<T>()[query] + (firstHead + lesser(head, heads - 1)) * job.headDim;
            greatest[head] = -HUGE_VALF;
            total[head] = 0;
        }
        const Vectors<T> keys = job.keys.of(query / job.fed, kvHead).template as<T>();
        const Vectors<T> values = job.values.of(query / job.fed, kvHead).template as<T>();
        const MaskRuns mask{job.runs, job.runCount};
        const int packs = static_cast<int>(ceilDiv(job.headDim, kPack));
        int crew = kAhead;
        while (crew < packs) crew *= 2;
        const bool isPacked = job.headDim % kPack == 0 && isAligned(values[0]) && isAligned(values[1]);
        typename Team::template Own<float> sums[kBunch][kPack]{};
        const int64_t end = lesser((part + 1) * job.keysPerPart, job.keyCount);
        for (int64_t first = part * job.keysPerPart; first < end; first += kLanes) {
            const unsigned seen = team.reduce(
                [&](int lane) { return first + lane < end && mask.shows(query, first + lane) ? 1U << lane : 0U; },
                [](unsigned a, unsigned b) { return a | b; });
            if (seen == 0) continue;

            typename Team::template Own<float> weights[kBunch]{};  // scores at first
            team.each([&](int lane) {
                const bool sees = (seen >> lane & 1U) != 0;
                float scores[kBunch]{};
                if (sees) score(queries, keys[first + lane], scores);
                GENSCOPE_UNROLL
                for (int head = 0; head < kBunch; ++head)
                    weights[head][lane] = sees ? scores[head] * job.scale : -HUGE_VALF;
            });
            GENSCOPE_UNROLL
            for (int head = 0; head < kBunch; ++head) {
                const float top = fmaxf(greatest[head], maxOver(team, [&](int lane) { return weights[head][lane]; }));
                const float kept = weightOf(greatest[head], top);
                greatest[head] = top;
                total[head] = total[head] * kept + sumOver(team, [&](int lane) {
                                  for (int k = 0; k < kPack; ++k) sums[head][k][lane] *= kept;
                                  return weights[head][lane] = weightOf(weights[head][lane], top);
                              });
            }
            team.each([&](int lane) {
                const int pack = lane & (crew - 1);
                const Vectors<T> own{values[first], values.stride};
                if (isPacked) {
                    weigh<kAhead>(team, lane, crew, seen, weights, sums, [&](int key, bool isSeen) {
                        return (isSeen && pack < packs ? Pack<T>::at(own[key], pack) : Pack<T>{}).widened();
                    });
                } else {
                    weigh<1>(team, lane, crew, seen, weights, sums,
                             [&](int key, bool isSeen) { return isSeen ? oneByOne(own[key], pack) : Floats{}; });
                }
            });
        }
        team.each([&](int lane) {
            GENSCOPE_UNROLL
            for (int head = 0; head < kBunch; ++head) {
                if (head >= heads) continue;
                float* out = job.parts.of(query, firstHead + head, part);
                GENSCOPE_UNROLL
                for (int k = 0; k < kPack; ++k) {
                    float sum = 0;
                    for (int other = 0; other < kLanes; other += crew)
                        sum += team.ofLane(sums[head][k], other + (lane & (crew - 1)));
                    if (lane * kPack + k < job.headDim) out[lane * kPack + k] = sum;
                }
                if (lane != 0) continue;
                out[job.headDim] = greatest[head];
                out[job.headDim + 1] = total[head];
            }
        });
    }
};

// NOLINTEND(modernize-avoid-c-arrays)

/// A lane for each channel of each head of each query. A query that sees no key gets zeros, as it does from LibTorch.
struct AttentionSumGrid {
    static constexpr int kLanes = kWarpSize;

    AttentionSumJob job;

    GENSCOPE_HOST_DEVICE int64_t stretches() const { return ceilDiv(job.parts.headDim, kLanes); }
    int64_t teams() const { return job.parts.queries * job.parts.heads * stretches(); }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t index) const {
        const AttentionParts& parts = job.parts;
        const int64_t head = index / stretches() % parts.heads;
        const int64_t query = index / stretches() / parts.heads;
        const float greatest = maxOver(team, [&](int lane) {
            float top = -HUGE_VALF;
            for (int64_t part = lane; part < parts.count; part += kLanes)
                top = fmaxf(top, parts.of(query, head, part)[parts.headDim]);
            return top;
        });
        team.each([&](int lane) {
            const int64_t channel = index % stretches() * kLanes + lane;
            if (channel >= parts.headDim) return;
            float sum = 0;
            float total = 0;
            for (int64_t part = 0; part < parts.count; ++part) {
                const float* found = parts.of(query, head, part);
                const float kept = weightOf(found[parts.headDim], greatest);
                sum += found[channel] * kept;
                total += found[parts.headDim + 1] * kept;
            }
            job.out[query].set(head * parts.headDim + channel, total == 0 ? 0 : sum / total);
        });
    }
};

}  // namespace genscope::kernels::cuda
