// What the kernels share. Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(GENSCOPE_SIMD_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GENSCOPE_SIMD_H
#undef GENSCOPE_SIMD_H
#else
#define GENSCOPE_SIMD_H
#endif

#include <array>
#include <cfloat>

#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"
#include "kernels/scalar.h"

// Loops over arrays of vectors must be unrolled for those to live in registers.
#define GENSCOPE_UNROLLED _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using V = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

/// A panel is [depth, kPanel], and a tile is kTileRows of its rows' width: as much as the registers hold.
inline constexpr int64_t kPanel = 2 * kLanes;
inline constexpr int64_t kTileRows = kLanes == 16 ? 12 : 6;

HWY_INLINE V all(float value) {
    return hn::Set(Floats(), value);
}

HWY_INLINE V load(const float* from) {
    return hn::LoadU(Floats(), from);
}

HWY_INLINE void store(V values, float* to) {
    hn::StoreU(values, Floats(), to);
}

/// At most `count` values, and `filler` in the other lanes.
HWY_INLINE V load(const float* from, int64_t count, float filler = 0) {
    if (HWY_LIKELY(count >= kLanes)) return load(from);
    std::array<float, kLanes> lanes;
    lanes.fill(filler);
    std::memcpy(lanes.data(), from, count * sizeof(float));
    return load(lanes.data());
}

HWY_INLINE void store(V values, float* to, int64_t count) {
    if (HWY_LIKELY(count >= kLanes)) return store(values, to);
    std::array<float, kLanes> lanes;
    store(values, lanes.data());
    std::memcpy(to, lanes.data(), count * sizeof(float));
}

HWY_INLINE float sumOf(V values) {
    return hn::GetLane(hn::SumOfLanes(Floats(), values));
}

/// Highway's own loses NaNs, which a debugger must show, and does not overflow to infinity.
HWY_INLINE V exponential(V x) {
    const V inRange = hn::IfThenZeroElse(x < all(-87), hn::Exp(Floats(), hn::Max(x, all(-87))));
    return hn::IfThenElse(x < all(88), inRange, x * all(HUGE_VALF));
}

/// A matrix whose values are taken one at a time, so either axis may be the contiguous one.
struct Factors {
    const float* data;
    int64_t rows, depth, rowStride, depthStride;
};

/// tiles [rows, kPanel] = or += factors × panel. `tiles` needs room for whole tiles.
HWY_INLINE void multiplyPanel(const Factors& factors, const float* panel, float* tiles, bool adds) {
    for (int64_t first = 0; first < factors.rows; first += kTileRows, tiles += kTileRows * kPanel) {
        std::array<const float*, kTileRows> rows;
        std::array<V, kTileRows> low, high;
        GENSCOPE_UNROLLED
        for (int64_t row = 0; row < kTileRows; ++row) {
            rows[row] = factors.data + std::min(first + row, factors.rows - 1) * factors.rowStride;
            low[row] = adds ? load(tiles + row * kPanel) : all(0);
            high[row] = adds ? load(tiles + row * kPanel + kLanes) : all(0);
        }
#pragma GCC unroll 2
        for (int64_t k = 0; k < factors.depth; ++k) {
            const V left = load(panel + k * kPanel);
            const V right = load(panel + k * kPanel + kLanes);
            GENSCOPE_UNROLLED
            for (int64_t row = 0; row < kTileRows; ++row) {
                const V factor = all(rows[row][k * factors.depthStride]);
                low[row] = hn::MulAdd(factor, left, low[row]);
                high[row] = hn::MulAdd(factor, right, high[row]);
            }
        }
        GENSCOPE_UNROLLED
        for (int64_t row = 0; row < kTileRows; ++row) {
            store(low[row], tiles + row * kPanel);
            store(high[row], tiles + row * kPanel + kLanes);
        }
    }
}

/// to[column][row] = from[row][column], in blocks of 4 × 4.
inline void transpose(Vectors<float> from, int64_t rows, int64_t columns, Vectors<float> to) {
    const hn::Full128<float> four;
    const hn::Full128<std::uint64_t> pairs;
    for (int64_t row = 0; row < rows; row += 4) {
        int64_t column = 0;
        for (; row + 4 <= rows && column + 4 <= columns; column += 4) {
            const auto a = hn::LoadU(four, from[row] + column), b = hn::LoadU(four, from[row + 1] + column);
            const auto c = hn::LoadU(four, from[row + 2] + column), d = hn::LoadU(four, from[row + 3] + column);
            const auto abLow = hn::BitCast(pairs, hn::InterleaveLower(four, a, b));
            const auto cdLow = hn::BitCast(pairs, hn::InterleaveLower(four, c, d));
            const auto abHigh = hn::BitCast(pairs, hn::InterleaveUpper(four, a, b));
            const auto cdHigh = hn::BitCast(pairs, hn::InterleaveUpper(four, c, d));
            hn::StoreU(hn::BitCast(four, hn::InterleaveLower(pairs, abLow, cdLow)), four, to[column] + row);
            hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(pairs, abLow, cdLow)), four, to[column + 1] + row);
            hn::StoreU(hn::BitCast(four, hn::InterleaveLower(pairs, abHigh, cdHigh)), four, to[column + 2] + row);
            hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(pairs, abHigh, cdHigh)), four, to[column + 3] + row);
        }
        for (; column < columns; ++column) {
            for (int64_t each = row; each < std::min(row + 4, rows); ++each) to[column][each] = from[each][column];
        }
    }
}

/// Makes each of up to kPanel vectors a lane of the panel. Spare lanes are zero.
inline void packPanel(Vectors<float> vectors, int64_t count, int64_t depth, float* panel) {
    if (count < kPanel) std::fill_n(panel, depth * kPanel, 0);
    transpose(vectors, count, depth, {panel, kPanel});
}

}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
