#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/panels.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

/// In prefill, each query is a lane of a panel.
constexpr int64_t kPanelVectors = 2;
constexpr int64_t kPanel = kPanelVectors * kLanes;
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

/// Four keys at a time, which share the query's loads and the sums across lanes. It sends for the values meanwhile.
template <typename T>
void scoreKeys(const AttentionJob& job, const float* query, Vectors<T> keys, Vectors<T> values, Span span,
               float* scores) {
    const hn::Full128<float> four;
    const int64_t whole = job.headDim / kLanes * kLanes;
    int64_t key = span.begin;
    for (; key + 4 <= span.end && whole == job.headDim; key += 4, scores += 4) {
        std::array<V, 4> sums{all(0), all(0), all(0), all(0)};
        for (int64_t k = 0; k < whole; k += kLanes) {
            GENSCOPE_UNROLLED
            for (int64_t each = 0; each < 4; ++each)
                sums[each] = hn::MulAdd(load(query + k), load(keys[key + each] + k), sums[each]);
        }
        for (int64_t at = 0; at < 4 * whole; at += kLine<T>) {
            hwy::Prefetch(keys[key + 16] + at);
            __builtin_prefetch(values[key] + at, 0, 2);
        }
        const auto addNeighbours = [&](auto low, auto high) HWY_ATTR {
            return hn::ConcatEven(four, high, low) + hn::ConcatOdd(four, high, low);
        };
        const auto totals = addNeighbours(addNeighbours(foldToFour(Floats(), sums[0]), foldToFour(Floats(), sums[1])),
                                          addNeighbours(foldToFour(Floats(), sums[2]), foldToFour(Floats(), sums[3])));
        hn::StoreU(totals * hn::Set(four, job.scale), four, scores);
    }
    for (; key < span.end; ++key) {
        V sum = all(0);
        for (int64_t k = 0; k < whole; k += kLanes) sum = hn::MulAdd(load(query + k), load(keys[key] + k), sum);
        float score = sumOf(sum);
        for (int64_t k = whole; k < job.headDim; ++k) score += query[k] * toFloat(keys[key][k]);
        *scores++ = score * job.scale;
    }
}

/// Mixes kVectors vectors of each value at a time, from `column` on, and returns the first column left.
template <int64_t kVectors, typename T>
int64_t mixValues(Vectors<T> values, const float* weights, int64_t count, float total, int64_t column, int64_t width,
                  T* out) {
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
        std::array<V, kVectors> sums;
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) sums[part] = all(0);
        for (int64_t key = 0; key < count; ++key) {
            GENSCOPE_UNROLLED
            for (int64_t part = 0; part < kVectors; ++part) {
                if (part * kLanes % kLine<T> == 0) hwy::Prefetch(values[key + 8] + column + part * kLanes);
                sums[part] = hn::MulAdd(all(weights[key]), load(values[key] + column + part * kLanes), sums[part]);
            }
        }
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) store(sums[part] / all(total), out + column + part * kLanes);
    }
    return column;
}

template <typename T>
void attendOne(const AttentionJob& job, int64_t query, int64_t head, Vectors<T> keys, Vectors<T> values) {
    T* out = job.out.as<T>()[query] + head * job.headDim;
    std::fill_n(out, job.headDim, T{});
    const Span hull = hullOf(job, query, 1, {0, job.keyCount});
    const int64_t count = hull.end - hull.begin;
    if (count <= 0) return;
    float* widened = scratch(Scratch::Task, job.headDim + count + kLanes);
    float* scores = widened + job.headDim;
    convertValues(job.queries.as<T>()[query] + head * job.headDim, job.headDim, widened);
    std::fill_n(scores, count + kLanes, -HUGE_VALF);
    for (int64_t run = 0; run < job.runCount; ++run) {
        const Span span = runOf(job, query, run, hull);
        if (span.begin >= span.end) continue;
        scoreKeys(job, widened, keys, values, span, scores + (span.begin - hull.begin));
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
        float sum = 0;
        for (int64_t key = 0; key < count; ++key) sum += scores[key] * toFloat(values[key][column]);
        assign(out[column], sum / total);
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

/// The softmax of each lane, kept running over blocks of keys, so that memory does not grow with the context.
struct RunningSoftmax {
    std::array<V, kPanelVectors> best, totals;
    std::array<V, kPanelVectors> fading;  // what the last block made of the weights before it

    /// Turns a block's scores [size, kPanel] into a panel of weights for products of `F`, in place.
    template <typename F>
    HWY_INLINE void weigh(float* scores, int64_t size) {
        if (size % kPerWord<F> != 0) std::fill_n(scores + size * kPanel, kPanel, -HUGE_VALF);
        for (int64_t part = 0; part < kPanelVectors; ++part) {
            const Vectors<float> lanes{scores + part * kLanes, kPanel};
            V top = best[part];
            for (int64_t key = 0; key < size; ++key) top = hn::Max(top, load(lanes[key]));
            fading[part] = exponential(best[part] - top);
            V total = totals[part] * fading[part];
            for (int64_t key = 0; key < size; key += kPerWord<F>) {
                V weights = exponential(load(lanes[key]) - top);
                total += weights;
                if constexpr (kPerWord<F> == 2) {
                    const V next = exponential(load(lanes[key + 1]) - top);
                    total += next;
                    weights = roundedPairs(weights, next);
                }
                store(weights, lanes[key / kPerWord<F>]);
            }
            best[part] = top;
            totals[part] = total;
        }
    }
};

/// `count` vectors as values of type `F`: where they lie if they are, and else converted into `room`.
template <typename F, typename T>
Vectors<const F> factorsOf(Vectors<T> vectors, int64_t count, int64_t width, float* room) {
    if constexpr (std::is_same_v<F, T>) {
        return {vectors.data, vectors.stride};
    } else {
        for (int64_t index = 0; index < count; ++index) convertValues(vectors[index], width, room + index * width);
        return {room, width};
    }
}

/// Values [count, width] as the factors [width, count].
template <typename F, typename T>
Factors<F> mixingFactors(Vectors<T> values, int64_t count, int64_t width, float* room) {
    if constexpr (kPerWord<F> == 1) {
        const Vectors<const F> rows = factorsOf<F>(values, count, width, room);
        return {rows.data, width, count, 1, rows.stride};
    } else {
        packColumns<F>(Vectors<const T>{values.data, values.stride}, count, width, {room, width});
        return {reinterpret_cast<const F*>(room), width, ceilDiv(count, 2), 2, 2 * width};
    }
}

/// Multiplies values of type `F`.
template <typename F, typename T>
void attendPanel(const AttentionJob& job, int64_t query, int64_t count, int64_t head, Vectors<T> keys,
                 Vectors<T> values) {
    const int64_t width = job.headDim;
    float* queries = scratch(Scratch::Task, (2 * width + kTileRows + kKeyBlock) * kPanel + kKeyBlock * width);
    float* scores = queries + width * kPanel;            // [kKeyBlock, kPanel]
    float* mixed = scores + kKeyBlock * kPanel;          // [width and a spare tile, kPanel]
    float* room = mixed + (width + kTileRows) * kPanel;  // [kKeyBlock, width]
    const Vectors<T> given{job.queries.as<T>()[query] + head * width, job.queries.stride};
    packRows(factorsOf<F>(given, count, width, room), count, width, {queries, kPanel});
    std::fill_n(mixed, (width + kTileRows) * kPanel, 0);
    RunningSoftmax softmax{{all(-FLT_MAX), all(-FLT_MAX)}, {all(0), all(0)}};
    const V scale = all(job.scale);

    for (Span rest = hullOf(job, query, count, {0, job.keyCount}); rest.begin < rest.end;) {
        const Span block{rest.begin, std::min(rest.begin + kKeyBlock, rest.end)};
        const int64_t size = block.end - block.begin;
        const Vectors<const F> some = factorsOf<F>(Vectors<T>{keys[block.begin], keys.stride}, size, width, room);
        const Factors<F> scoring{some.data, size, width / kPerWord<F>, some.stride, kPerWord<F>};
        for (int64_t first = 0; first < size; first += kTileRows) {
            multiplyTile<kPanelVectors>(scoring, first, queries,
                                        [&](int64_t key, int64_t part, V sum) GENSCOPE_INLINED {
                                            store(sum * scale, scores + key * kPanel + part * kLanes);
                                        });
        }
        hideKeys(job, query, count, block, scores);
        softmax.weigh<F>(scores, size);
        const Factors<F> mixing = mixingFactors<F>(Vectors<T>{values[block.begin], values.stride}, size, width, room);
        for (int64_t first = 0; first < width; first += kTileRows) {
            multiplyTile<kPanelVectors>(mixing, first, scores, [&](int64_t row, int64_t part, V sum) GENSCOPE_INLINED {
                float* at = mixed + row * kPanel + part * kLanes;
                store(hn::MulAdd(load(at), softmax.fading[part], sum), at);
            });
        }
        rest = hullOf(job, query, count, {block.end, rest.end});
    }
    for (int64_t part = 0; part < kPanelVectors; ++part) {
        // A query that sees nothing, as padding may, gives zeros.
        const auto seesNothing = softmax.totals[part] == all(0);
        const V share = all(1) / softmax.totals[part];
        for (int64_t at = part * kLanes; at < width * kPanel; at += kPanel)
            store(hn::IfThenZeroElse(seesNothing, load(mixed + at) * share), mixed + at);
    }
    transpose(Vectors<const float>{mixed, kPanel}, width, count, {room, width});
    for (int64_t lane = 0; lane < count; ++lane)
        convertValues(room + lane * width, width, job.out.as<T>()[query + lane] + head * width);
}

template <typename T, typename F = float>
void attendAll(const AttentionJob& job) {
    const int64_t together = job.fed < 4 ? 1 : kPanel;
    const int64_t parts = ceilDiv(job.fed, together);
    const int64_t cost = 2 * job.keyCount * job.headDim * std::min<int64_t>(together, 4);
    inParallel(job.rows * job.heads * parts, cost, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t item = begin; item < end; ++item) {
            const int64_t row = item / parts / job.heads;
            const int64_t head = item / parts % job.heads;
            const int64_t first = item % parts * together;
            const int64_t kvHead = (job.firstQueryHead + head) / job.queriesPerKv;
            const Vectors<T> keys = job.keys.of(row, kvHead).as<T>();
            const Vectors<T> values = job.values.of(row, kvHead).as<T>();
            if (together == 1) {
                attendOne(job, row * job.fed + first, head, keys, values);
            } else {
                attendPanel<F>(job, row * job.fed + first, std::min(together, job.fed - first), head, keys, values);
            }
        }
    });
}

void attend(const AttentionJob& job) {
    const Element element = job.queries.first.element;
    if (element == Element::Float32) return attendAll<float>(job);
    if (element == Element::Float16) return attendAll<Float16>(job);
    if (multipliesPairs() && job.headDim % 2 == 0) return attendAll<BFloat16, PairedIfBuilt>(job);
    attendAll<BFloat16>(job);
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
