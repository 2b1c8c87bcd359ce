// The inner loops of matrix products. Included once for each instruction set, like simd.h.
//
// One matrix is packed as a panel, [depth, some vectors], and the other's values are broadcast one word at a time. A
// word is 32 bits: a float, or two bfloat16 values that are neighbours along the depth. Words of either kind lie in
// floats.
#if defined(GENSCOPE_PANELS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GENSCOPE_PANELS_H
#undef GENSCOPE_PANELS_H
#else
#define GENSCOPE_PANELS_H
#endif

#include "kernels/cpu/elements.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {

template <typename F>
inline constexpr int64_t kPerWord = std::is_same_v<F, float> ? 1 : 2;

/// The rows of a tile, whose sums stay in registers.
inline constexpr int64_t kTileRows = kLanes == 16 ? 8 : 6;

template <typename F>
HWY_INLINE V multiplyAdd(V a, V b, V sums) {
    static_assert(std::is_same_v<F, float>);
    return hn::MulAdd(a, b, sums);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
/// The type to multiply when `multipliesPairs`.
using PairedIfBuilt = BFloat16;

/// As assembly: the intrinsic would let the compiler use that extension anywhere in the functions around it.
template <>
HWY_INLINE V multiplyAdd<BFloat16>(V a, V b, V sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
}
#else
using PairedIfBuilt = float;
#endif

/// The words at `from`, which need not be aligned as floats are.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> loadWords(Tag tag, const void* from) {
    return hn::BitCast(tag, hn::LoadU(hn::Repartition<std::uint8_t, Tag>(), static_cast<const std::uint8_t*>(from)));
}

HWY_INLINE V broadcastWord(const void* from) {
    float word = 0;
    std::memcpy(&word, from, sizeof word);
    return all(word);
}

/// Of values that bfloat16 holds exactly.
HWY_INLINE V pairsOf(V first, V second) {
    return hn::BitCast(Floats(), hn::Or(hn::ShiftRight<16>(bitsOf(first)), bitsOf(second)));
}

/// Of finite values. A tie goes away from zero.
HWY_INLINE V roundedPairs(V first, V second) {
    const auto half = hn::Set(Words(), 0x8000);
    return pairsOf(hn::BitCast(Floats(), bitsOf(first) + half),
                   hn::BitCast(Floats(), hn::And(bitsOf(second) + half, hn::Set(Words(), 0xFFFF0000U))));
}

/// The matrix that is broadcast, so either axis may be the contiguous one. `depth` counts words, and the strides
/// values.
template <typename F>
struct Factors {
    const F* data;
    int64_t rows, depth, rowStride, depthStride;
};

/// Multiplies kTileRows rows from `first` by a panel of kVectors, and gives each vector of sums to
/// `take(row, part, sums)`. Rows past the last one repeat it. With kPrefetches, it also asks for the next tile's rows.
template <int64_t kVectors, bool kPrefetches = false, typename F, typename Take>
HWY_INLINE void multiplyTile(const Factors<F>& factors, int64_t first, const float* panel, Take take) {
    std::array<const F*, kTileRows> rows;
    std::array<std::array<V, kVectors>, kTileRows> sums;
    GENSCOPE_UNROLLED
    for (int64_t row = 0; row < kTileRows; ++row) {
        rows[row] = factors.data + std::min(first + row, factors.rows - 1) * factors.rowStride;
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) sums[row][part] = all(0);
    }
    for (int64_t k = 0; k < factors.depth;) {
        GENSCOPE_UNROLLED
        for (int64_t row = 0; row < (kPrefetches ? kTileRows : 0); ++row)
            __builtin_prefetch(rows[row] + (kTileRows * factors.rowStride + k * factors.depthStride), 0, 2);
        const int64_t end = kPrefetches ? std::min(k + kLine<float>, factors.depth) : factors.depth;
        do {
            std::array<V, kVectors> lanes;
            GENSCOPE_UNROLLED
            for (int64_t part = 0; part < kVectors; ++part) lanes[part] = load(panel + part * kLanes);
            GENSCOPE_UNROLLED
            for (int64_t row = 0; row < kTileRows; ++row) {
                const V factor = broadcastWord(rows[row] + k * factors.depthStride);
                GENSCOPE_UNROLLED
                for (int64_t part = 0; part < kVectors; ++part)
                    sums[row][part] = multiplyAdd<F>(factor, lanes[part], sums[row][part]);
            }
            panel += kVectors * kLanes;
        } while (++k < end);
    }
    GENSCOPE_UNROLLED
    for (int64_t row = 0; row < kTileRows; ++row) {
        GENSCOPE_UNROLLED
        for (int64_t part = 0; part < kVectors; ++part) take(first + row, part, sums[row][part]);
    }
}

/// Four words from `first`, then four from `gap` values on, and so on.
template <typename Tag, typename F>
HWY_INLINE hn::Vec<Tag> loadFours(Tag tag, const F* first, int64_t gap) {
    if constexpr (hn::MaxLanes(Tag()) == 4) {
        return loadWords(tag, first);
    } else {
        const hn::Half<Tag> half;
        return hn::Combine(tag, loadFours(half, first + hn::MaxLanes(half) / 4 * gap, gap),
                           loadFours(half, first, gap));
    }
}

/// to[word][row] = the word of from[row], in blocks of kLanes rows and four words.
template <typename F>
void transpose(Vectors<const F> from, int64_t rows, int64_t words, Vectors<float> to) {
    const hn::Repartition<std::uint64_t, Floats> longs;
    for (int64_t row = 0; row < rows; row += kLanes) {
        int64_t word = 0;
        for (; row + kLanes <= rows && word + 4 <= words; word += 4) {
            const auto fours = [&](int64_t offset) GENSCOPE_INLINED {
                return loadFours(Floats(), from[row + offset] + word * kPerWord<F>, 4 * from.stride);
            };
            const V a = fours(0), b = fours(1), c = fours(2), d = fours(3);
            const auto abLow = hn::BitCast(longs, hn::InterleaveLower(Floats(), a, b));
            const auto cdLow = hn::BitCast(longs, hn::InterleaveLower(Floats(), c, d));
            const auto abHigh = hn::BitCast(longs, hn::InterleaveUpper(Floats(), a, b));
            const auto cdHigh = hn::BitCast(longs, hn::InterleaveUpper(Floats(), c, d));
            store(hn::BitCast(Floats(), hn::InterleaveLower(longs, abLow, cdLow)), to[word] + row);
            store(hn::BitCast(Floats(), hn::InterleaveUpper(longs, abLow, cdLow)), to[word + 1] + row);
            store(hn::BitCast(Floats(), hn::InterleaveLower(longs, abHigh, cdHigh)), to[word + 2] + row);
            store(hn::BitCast(Floats(), hn::InterleaveUpper(longs, abHigh, cdHigh)), to[word + 3] + row);
        }
        for (; word < words; ++word) {
            for (int64_t each = row; each < std::min(row + kLanes, rows); ++each)
                std::memcpy(to[word] + each, from[each] + word * kPerWord<F>, sizeof(float));
        }
    }
}

/// Makes each of `count` rows of `depth` values a lane of the panel. Spare lanes are zero.
template <typename F>
void packRows(Vectors<const F> rows, int64_t count, int64_t depth, Vectors<float> panel) {
    if (count < panel.stride) std::fill_n(panel.data, depth / kPerWord<F> * panel.stride, 0);
    transpose(rows, count, depth / kPerWord<F>, panel);
}

/// The same for the `count` columns of `depth` rows, which become words of `F`. A last word's spare half is zero.
template <typename F, typename W>
void packColumns(Vectors<const W> rows, int64_t depth, int64_t count, Vectors<float> panel) {
    for (int64_t k = 0; k < depth; k += kPerWord<F>) {
        for (int64_t at = 0; at < panel.stride; at += kLanes) {
            V words = load(rows[k] + at, count - at);
            if constexpr (kPerWord<F> == 2)
                words = pairsOf(words, k + 1 < depth ? load(rows[k + 1] + at, count - at) : all(0));
            store(words, panel[k / kPerWord<F>] + at, panel.stride - at);
        }
    }
}

}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
