#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Keys scored at once for a panel of queries. A whole number of tiles.
constexpr int64_t kKeyBlock = 96;

struct Span {
    int64_t begin, end;
};

Span runOf(const AttentionJob& job, int64_t query, int64_t run, Span within) {
    const int64_t* ends = job.runs + 2 * (query * job.runCount + run);
    return {std::max(ends[0], within.begin), std::min(ends[1], within.end)};
}

/// From the first to the last key `within` that any of `count` queries sees.
Span hullOf(const AttentionJob& job, int64_t query, int64_t count, Span within) {
    Span hull{within.end, within.begin};
    for (int64_t run = 0; run < count * job.runCount; ++run) {
        const Span keys = runOf(job, query, run, within);
        if (keys.begin < keys.end) hull = {std::min(hull.begin, keys.begin), std::max(hull.end, keys.end)};
    }
    return hull;
}

template <typename Tag>
HWY_INLINE auto foldToFour(Tag, hn::Vec<Tag> values) {
    if constexpr (hn::MaxLanes(Tag()) == 4) {
        return values;
    } else {
        const hn::Half<Tag> half;
        return foldToFour(half, hn::LowerHalf(half, values) + hn::UpperHalf(half, values));
    }
}

/// Four keys at a time, which share the query's loads and the sums across lanes.
void scoreKeys(const AttentionJob& job, const float* query, Vectors<float> keys, Span span, float* scores) {
    const hn::Full128<float> four;
    const int64_t whole = job.headDim / kLanes * kLanes;
    int64_t key = span.begin;
    for (; key + 4 <= span.end && whole == job.headDim; key += 4, scores += 4) {
        std::array<V, 4> sums{all(0), all(0), all(0), all(0)};
        for (int64_t k = 0; k < whole; k += kLanes) {
            GENSCOPE_UNROLLED
            for (int64_t each = 0; each < 4; ++each)
                sums[each] = hn::MulAdd(load(query + k), load(keys[key + each] + k), sums[each]);
            for (int64_t line = 0; line < 4 * kLanes; line += 16) hwy::Prefetch(keys[key + 8] + 4 * k + line);
        }
        const auto addPairs = [&](auto low, auto high)
                                  HWY_ATTR { return hn::ConcatEven(four, high, low) + hn::ConcatOdd(four, high, low); };
        const auto totals = addPairs(addPairs(foldToFour(Floats(), sums[0]), foldToFour(Floats(), sums[1])),
                                     addPairs(foldToFour(Floats(), sums[2]), foldToFour(Floats(), sums[3])));
        hn::StoreU(totals * hn::Set(four, job.scale), four, scores);
    }
    for (; key < span.end; ++key) {
        V sum = all(0);
        for (int64_t k = 0; k < whole; k += kLanes) sum = hn::MulAdd(load(query + k), load(keys[key] + k), sum);
        float score = sumOf(sum);
        for (int64_t k = whole; k < job.headDim; ++k) score += query[k] * keys[key][k];
        *scores++ = score * job.scale;
    }
}

/// Mixes kVectors vectors of each value at a time, from `column` on, and returns the first column left.
template <int64_t kVectors>
int64_t mixValues(Vectors<float> values, const float* weights, int64_t count, float total, int64_t column,
                  int64_t width, float* out) {
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
        std::array<V, kVectors> sums;
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) sums[part] = all(0);
        for (int64_t key = 0; key < count; ++key) {
            GENSCOPE_UNROLLED
            for (int64_t part = 0; part < kVectors; ++part) {
                if (part * kLanes % 16 == 0) hwy::Prefetch(values[key + 8] + column + part * kLanes);
                sums[part] = hn::MulAdd(all(weights[key]), load(values[key] + column + part * kLanes), sums[part]);
            }
        }
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) store(sums[part] / all(total), out + column + part * kLanes);
    }
    return column;
}

void attendOne(const AttentionJob& job, int64_t query, int64_t head, Vectors<float> keys, Vectors<float> values) {
    float* out = job.out[query] + head * job.headDim;
    std::fill_n(out, job.headDim, 0);
    const Span hull = hullOf(job, query, 1, {0, job.keyCount});
    const int64_t count = hull.end - hull.begin;
    if (count <= 0) return;
    float* scores = scratch(Scratch::Task, count + kLanes);
    std::fill_n(scores, count + kLanes, -HUGE_VALF);
    for (int64_t run = 0; run < job.runCount; ++run) {
        const Span span = runOf(job, query, run, hull);
        if (span.begin >= span.end) continue;
        scoreKeys(job, job.queries[query] + head * job.headDim, keys, span, scores + (span.begin - hull.begin));
    }
    V best = all(-FLT_MAX);
    for (int64_t key = 0; key < count; key += kLanes) best = hn::Max(best, load(scores + key));
    best = hn::MaxOfLanes(Floats(), best);
    V totals = all(0);
    for (int64_t key = 0; key < count; key += kLanes) {
        const V weights = exponential(load(scores + key) - best);
        store(weights, scores + key);
        totals += weights;
    }
    const float total = sumOf(totals);
    if (total == 0) return;
    values.data = values[hull.begin];
    int64_t column = mixValues<8>(values, scores, count, total, 0, job.headDim, out);
    column = mixValues<4>(values, scores, count, total, column, job.headDim, out);
    column = mixValues<1>(values, scores, count, total, column, job.headDim, out);
    for (; column < job.headDim; ++column) {
        for (int64_t key = 0; key < count; ++key) out[column] += scores[key] / total * values[key][column];
    }
}

/// Sets the scores [keys of the block, kPanel] that a query does not see to minus infinity.
void hideKeys(const AttentionJob& job, int64_t query, int64_t count, Span block, float* scores) {
    for (int64_t lane = 0; lane < count; ++lane) {
        for (int64_t key = block.begin; key < block.end;) {
            Span next{block.end, block.end};
            for (int64_t run = 0; run < job.runCount; ++run) {
                const Span span = runOf(job, query + lane, run, {key, block.end});
                if (span.begin < span.end && span.begin < next.begin) next = span;
            }
            for (; key < next.begin; ++key) scores[(key - block.begin) * kPanel + lane] = -HUGE_VALF;
            key = next.end;
        }
    }
}

/// Each query is a lane. The softmax is kept running over blocks of keys, so memory does not grow with the context.
void attendPanel(const AttentionJob& job, int64_t query, int64_t count, int64_t head, Vectors<float> keys,
                 Vectors<float> values) {
    const int64_t width = job.headDim;
    float* queries = scratch(Scratch::Task, (2 * width + kTileRows + kKeyBlock) * kPanel);
    float* scores = queries + width * kPanel;
    float* mixed = scores + kKeyBlock * kPanel;
    packPanel({job.queries[query] + head * width, job.queries.stride}, count, width, queries);
    for (int64_t at = 0; at < width * kPanel; at += kLanes) store(load(queries + at) * all(job.scale), queries + at);
    std::fill_n(mixed, (width + kTileRows) * kPanel, 0);
    std::array<V, 2> best{all(-FLT_MAX), all(-FLT_MAX)};
    std::array<V, 2> totals{all(0), all(0)};

    for (Span rest = hullOf(job, query, count, {0, job.keyCount}); rest.begin < rest.end;) {
        const Span block{rest.begin, std::min(rest.begin + kKeyBlock, rest.end)};
        const int64_t size = block.end - block.begin;
        multiplyPanel({keys[block.begin], size, width, keys.stride, 1}, queries, scores, false);
        hideKeys(job, query, count, block, scores);
        for (int64_t half = 0; half < 2; ++half) {
            V top = best[half];
            for (int64_t at = half * kLanes; at < size * kPanel; at += kPanel) top = hn::Max(top, load(scores + at));
            const V fading = exponential(best[half] - top);
            V total = totals[half] * fading;
            for (int64_t at = half * kLanes; at < size * kPanel; at += kPanel) {
                const V weights = exponential(load(scores + at) - top);
                store(weights, scores + at);
                total += weights;
            }
            for (int64_t at = half * kLanes; at < width * kPanel; at += kPanel)
                store(load(mixed + at) * fading, mixed + at);
            best[half] = top;
            totals[half] = total;
        }
        multiplyPanel({values[block.begin], width, size, 1, values.stride}, scores, mixed, true);
        rest = hullOf(job, query, count, {block.end, rest.end});
    }
    // A query that sees nothing, as padding may, gives zeros.
    for (int64_t at = 0; at < width * kPanel; at += kLanes) {
        const V total = totals[at / kLanes % 2];
        store(hn::IfThenZeroElse(total == all(0), load(mixed + at) / total), mixed + at);
    }
    transpose({mixed, kPanel}, width, count, {job.out[query] + head * width, job.out.stride});
}

void attend(const AttentionJob& job) {
    const int64_t together = job.fed < 4 ? 1 : kPanel;
    const int64_t parts = ceilDiv(job.fed, together);
    const int64_t cost = 2 * job.keyCount * job.headDim * std::min<int64_t>(together, 4);
    inParallel(job.rows * job.heads * parts, cost, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t item = begin; item < end; ++item) {
            const int64_t row = item / parts / job.heads;
            const int64_t head = item / parts % job.heads;
            const int64_t first = item % parts * together;
            const int64_t kvHead = (job.firstQueryHead + head) / job.queriesPerKv;
            const Vectors<float> keys = job.keys.of(row, kvHead);
            const Vectors<float> values = job.values.of(row, kvHead);
            if (together == 1) {
                attendOne(job, row * job.fed + first, head, keys, values);
            } else {
                attendPanel(job, row * job.fed + first, std::min(together, job.fed - first), head, keys, values);
            }
        }
    });
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(attend);

void attend(const AttentionJob& job) {
    HWY_DYNAMIC_DISPATCH(attend)(job);
}

}  // namespace genscope::kernels::cpu
#endif
