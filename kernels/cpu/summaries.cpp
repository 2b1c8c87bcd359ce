#define HWY_TARGET_INCLUDE "kernels/cpu/summaries.cpp"
#include "kernels/summaries.h"

#include <numeric>

#include <hwy/foreach_target.h>

#include "kernels/cpu/elements.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

using Longs = hn::Repartition<std::uint64_t, Floats>;

/// Values summed as floats before the sum goes into a double.
constexpr int64_t kBlock = 32 * kLanes;

/// `hashIndex` of consecutive indices. Its first product is kept up by adding.
class Hashes {
public:
    explicit Hashes(int64_t first)
        : products_((hn::Iota(Words(), 1) + hn::Set(Words(), static_cast<std::uint32_t>(first))) *
                    hn::Set(Words(), kFirstHashFactor)) {}

    HWY_INLINE hn::Vec<Words> next() {
        const auto hash = hn::Xor(products_, hn::ShiftRight<15>(products_)) * hn::Set(Words(), kSecondHashFactor);
        products_ += hn::Set(Words(), static_cast<std::uint32_t>(kLanes * kFirstHashFactor));
        return hn::Xor(hash, hn::ShiftRight<13>(hash));
    }

private:
    hn::Vec<Words> products_;
};

HWY_INLINE hn::Vec<Words> oddLanes(hn::Vec<Words> words) {
    return hn::BitCast(Words(), hn::ShiftRight<32>(hn::BitCast(Longs(), words)));
}

/// Adding zero turns -0 into 0.
HWY_INLINE hn::Vec<Longs> digestTerms(V values, hn::Vec<Words> factors) {
    const auto words = hn::BitCast(Words(), values + all(0));
    return hn::MulEven(words, factors) + hn::MulEven(oddLanes(words), oddLanes(factors));
}

/// GCC's reduction for AVX-512 adds signed numbers, which may not overflow.
HWY_INLINE std::uint64_t wrappingSumOf(hn::Vec<Longs> terms) {
    std::array<std::uint64_t, kLanes / 2> lanes{};
    hn::StoreU(terms, Longs(), lanes.data());
    return std::accumulate(lanes.begin(), lanes.end(), std::uint64_t{0});
}

template <bool kHasPrevious>
Summary summarizeVector(const SummaryJob& job, int64_t vector) {
    const float* values = job.values + vector * job.width;
    const float* previous = kHasPrevious ? job.previous + vector * job.width : nullptr;
    Hashes ofIndex(vector % job.vectorsPerDigest * job.width), ofColumn(0);
    auto digest = hn::Zero(Longs()), previousDigest = hn::Zero(Longs());
    Summary sums{};
    for (int64_t first = 0; first < job.width; first += kBlock) {
        V squares = all(0), changes = all(0);
        std::array<V, kProjections> projections{all(0), all(0), all(0), all(0)};
        const auto add = [&](int64_t at, int64_t count) GENSCOPE_INLINED {
            const V value = load(values + at, count);
            const auto factors = hn::Or(ofIndex.next(), hn::Set(Words(), 1));
            squares = hn::MulAdd(value, value, squares);
            digest += digestTerms(value, factors);
            if constexpr (kHasPrevious) {
                // The scan fetches its next head's old state, and this the new one's place, so memory is never idle.
                __builtin_prefetch(values + job.width + at, 0, 2);
                const V earlier = load(previous + at, count);
                changes = hn::MulAdd(value - earlier, value - earlier, changes);
                previousDigest += digestTerms(earlier, factors);
            } else {
                const auto negates = hn::Not(ofColumn.next());
                GENSCOPE_UNROLLED
                for (int k = 0; k < kProjections; ++k) {
                    const V sign = hn::And(hn::BitCast(Floats(), hn::ShiftLeftSame(negates, 15 - k)), all(-0.0F));
                    projections[k] += hn::Xor(value, sign);
                }
            }
        };
        const int64_t end = std::min(first + kBlock, job.width);
        int64_t at = first;
        for (; at + kLanes <= end; at += kLanes) add(at, kLanes);
        if (at < end) add(at, end - at);
        sums.squares += sumOf(squares);
        sums.changeSquares += sumOf(changes);
        GENSCOPE_UNROLLED
        for (int k = 0; k < kProjections; ++k) sums.projection[k] += kHasPrevious ? 0 : sumOf(projections[k]);
    }
    sums.digest = wrappingSumOf(digest);
    sums.previousDigest = wrappingSumOf(previousDigest);
    return sums;
}

void summarizeVectors(const SummaryJob& job, int64_t begin, int64_t end, Summary* summaries) {
    const auto isSafe = [](double squares) { return squares > 1e-24 && squares < HUGE_VAL; };
    for (int64_t vector = begin; vector < end; ++vector) {
        const bool hasPrevious = job.previous != nullptr;
        const Summary sums = hasPrevious ? summarizeVector<true>(job, vector) : summarizeVector<false>(job, vector);
        // What floats cannot sum, NaNs included, is rare enough to be done again in doubles.
        const bool holds = isSafe(sums.squares) && (!hasPrevious || isSafe(sums.changeSquares));
        summaries[vector] = holds ? sums : summarizeLane(job, vector, 0, 1);
    }
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(summarizeVectors);

void summarizeSome(const SummaryJob& job, int64_t begin, int64_t end, Summary* summaries) {
    if (!instructionSets().empty()) return HWY_DYNAMIC_DISPATCH(summarizeVectors)(job, begin, end, summaries);
    for (int64_t vector = begin; vector < end; ++vector) summaries[vector] = summarizeLane(job, vector, 0, 1);
}

void summarize(const SummaryJob& job, Summary* summaries) {
    inParallel(job.vectors, 4 * job.width,
               [&](int64_t begin, int64_t end) { summarizeSome(job, begin, end, summaries); });
}

}  // namespace genscope::kernels::cpu
#endif
