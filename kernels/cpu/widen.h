// Loads of stored weights as floats. Included once for each instruction set, like simd.h.
#if defined(GENSCOPE_WIDEN_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GENSCOPE_WIDEN_H
#undef GENSCOPE_WIDEN_H
#else
#define GENSCOPE_WIDEN_H
#endif

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {

/// kPanel consecutive values.
struct Pair {
    V low, high;
};

using Shorts = hn::Repartition<std::int16_t, Floats>;
using HalfShorts = hn::Half<Shorts>;

/// What `widen` gives is the value divided by this.
template <typename W>
inline constexpr float kWidenedUnit = std::is_same_v<W, Float8E4M3> ? 256 : 1;

HWY_INLINE V fromHalves(hn::Vec<HalfShorts> bits) {
    const V values = hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    if constexpr (HWY_TARGET != HWY_SSE4) return values;
    // Without F16C, Highway takes the exponent of infinities and NaNs for an ordinary one.
    return hn::IfThenElse(hn::Abs(values) < all(65536), values, hn::Or(values, all(HUGE_VALF)));
}

HWY_INLINE Pair fromHalves(hn::Vec<Shorts> bits) {
    return {fromHalves(hn::LowerHalf(HalfShorts(), bits)), fromHalves(hn::UpperHalf(HalfShorts(), bits))};
}

HWY_INLINE hn::Vec<HalfShorts> loadShorts(const void* from) {
    return hn::LoadU(HalfShorts(), static_cast<const std::int16_t*>(from));
}

HWY_INLINE hn::Vec<Shorts> loadSignedBytes(const void* from) {
    return hn::PromoteTo(Shorts(), hn::LoadU(hn::Rebind<std::int8_t, Shorts>(), static_cast<const std::int8_t*>(from)));
}

HWY_INLINE Pair widen(const float* from) {
    return {load(from), load(from + kLanes)};
}

HWY_INLINE Pair widen(const BFloat16* from) {
    const hn::RebindToSigned<Floats> words;
    return {hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(words, loadShorts(from)))),
            hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(words, loadShorts(from + kLanes))))};
}

HWY_INLINE Pair widen(const Float16* from) {
    return {fromHalves(loadShorts(from)), fromHalves(loadShorts(from + kLanes))};
}

HWY_INLINE Pair widen(const Float8E5M2* from) {
    return fromHalves(hn::ShiftLeft<8>(loadSignedBytes(from)));
}

/// Shifted into a float16, whose top exponent bit then holds a copy of the sign. That bit must be set for a NaN alone,
/// which is the one value that carries into it when 1 is added.
HWY_INLINE Pair widen(const Float8E4M3* from) {
    const auto bits = hn::ShiftLeft<7>(loadSignedBytes(from));
    return fromHalves(hn::Xor(bits, hn::And(bits + hn::Set(Shorts(), 0x80), hn::Set(Shorts(), 0x4000))));
}

template <typename W>
HWY_INLINE float widenOne(W value) {
    return toFloat(value) / kWidenedUnit<W>;
}

template <typename W>
HWY_INLINE void widenAll(const W* from, int64_t count, float* to) {
    int64_t index = 0;
    for (; index + kPanel <= count; index += kPanel) {
        const Pair values = widen(from + index);
        store(values.low, to + index);
        store(values.high, to + index + kLanes);
    }
    for (; index < count; ++index) to[index] = widenOne(from[index]);
}

}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
