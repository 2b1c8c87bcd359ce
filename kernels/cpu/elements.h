// Loads and stores of each type, as floats. Included once for each instruction set, like simd.h.
#if defined(GENSCOPE_ELEMENTS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GENSCOPE_ELEMENTS_H
#undef GENSCOPE_ELEMENTS_H
#else
#define GENSCOPE_ELEMENTS_H
#endif

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {

/// 2 × kLanes consecutive values.
struct TwoVectors {
    V low, high;
};

using Shorts = hn::Repartition<std::int16_t, Floats>;
using HalfShorts = hn::Half<Shorts>;

/// What a load gives is the value divided by this.
template <typename W>
inline constexpr float kWidenedUnit = std::is_same_v<W, Float8E4M3> ? 256 : 1;

HWY_INLINE V fromHalves(hn::Vec<HalfShorts> bits) {
    const V values = hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    if constexpr (HWY_TARGET != HWY_SSE4) return values;
    // Without F16C, Highway takes the exponent of infinities and NaNs for an ordinary one.
    return hn::IfThenElse(hn::Abs(values) < all(65536), values, hn::Or(values, all(HUGE_VALF)));
}

HWY_INLINE hn::Vec<HalfShorts> loadShorts(const void* from) {
    return hn::LoadU(HalfShorts(), static_cast<const std::int16_t*>(from));
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> loadSignedBytes(Tag tag, const void* from) {
    return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<std::int8_t, Tag>(), static_cast<const std::int8_t*>(from)));
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> loadAsHalves(Tag tag, const Float8E5M2* from) {
    return hn::ShiftLeft<8>(loadSignedBytes(tag, from));
}

/// Shifted into a float16, whose top exponent bit then holds a copy of the sign. That bit must be set for a NaN alone,
/// which is the one value that carries into it when 1 is added.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> loadAsHalves(Tag tag, const Float8E4M3* from) {
    const auto bits = hn::ShiftLeft<7>(loadSignedBytes(tag, from));
    return hn::Xor(bits, hn::And(bits + hn::Set(tag, 0x80), hn::Set(tag, 0x4000)));
}

HWY_INLINE V load(const BFloat16* from) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToSigned<Floats>(), loadShorts(from))));
}

HWY_INLINE V load(const Float16* from) {
    return fromHalves(loadShorts(from));
}

HWY_INLINE V load(const Float8E4M3* from) {
    return fromHalves(loadAsHalves(HalfShorts(), from));
}

HWY_INLINE V load(const Float8E5M2* from) {
    return fromHalves(loadAsHalves(HalfShorts(), from));
}

template <typename W>
HWY_INLINE TwoVectors loadTwo(const W* from) {
    if constexpr (sizeof(W) == 1) {
        const auto bits = loadAsHalves(Shorts(), from);
        return {fromHalves(hn::LowerHalf(HalfShorts(), bits)), fromHalves(hn::UpperHalf(HalfShorts(), bits))};
    } else {
        return {load(from), load(from + kLanes)};
    }
}

template <typename W>
HWY_INLINE float widenOne(W value) {
    return toFloat(value) / kWidenedUnit<W>;
}

/// As `assign` rounds. Highway's own conversion cuts the fraction off.
HWY_INLINE void store(V values, BFloat16* to) {
    const auto bits = bitsOf(values);
    const auto rounded = bits + hn::Set(Words(), 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto kept = hn::IfThenElse(hn::RebindMask(Words(), values == values), hn::ShiftRight<16>(rounded),
                                     hn::Set(Words(), 0x7FC0));
    const hn::RebindToUnsigned<HalfShorts> shorts;
    hn::StoreU(hn::TruncateTo(shorts, kept), shorts, &to->bits);
}

HWY_INLINE void store(V values, Float16* to) {
    if constexpr (HWY_TARGET == HWY_SSE4) {
        // Without F16C, Highway neither rounds nor keeps infinities and NaNs.
        std::array<float, kLanes> lanes;
        store(values, lanes.data());
        for (int64_t lane = 0; lane < kLanes; ++lane) assign(to[lane], lanes[lane]);
    } else {
        const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), values);
        const hn::RebindToUnsigned<HalfShorts> shorts;
        hn::StoreU(hn::BitCast(shorts, halves), shorts, &to->bits);
    }
}

/// At most `count` values, and `filler` in the other lanes.
template <typename T>
HWY_INLINE V load(const T* from, int64_t count, float filler = 0) {
    if (HWY_LIKELY(count >= kLanes)) return load(from);
    std::array<T, kLanes> lanes{};
    if (count > 0) std::memcpy(lanes.data(), from, count * sizeof(T));
    return hn::IfThenElse(hn::FirstN(Floats(), std::max<int64_t>(count, 0)), load(lanes.data()), all(filler));
}

template <typename T>
HWY_INLINE void store(V values, T* to, int64_t count) {
    if (HWY_LIKELY(count >= kLanes)) return store(values, to);
    std::array<T, kLanes> lanes;
    store(values, lanes.data());
    if (count > 0) std::memcpy(to, lanes.data(), count * sizeof(T));
}

// A loop takes the same branch each time, so these cost little more than those for a known type.
HWY_INLINE V load(AnyPointer from, int64_t count, float filler = 0) {
    if (from.element == Element::Float32) return load(static_cast<const float*>(from.data), count, filler);
    if (from.element == Element::BFloat16) return load(static_cast<const BFloat16*>(from.data), count, filler);
    return load(static_cast<const Float16*>(from.data), count, filler);
}

HWY_INLINE void store(V values, AnyPointer to, int64_t count) {
    if (to.element == Element::Float32) return store(values, static_cast<float*>(to.data), count);
    if (to.element == Element::BFloat16) return store(values, static_cast<BFloat16*>(to.data), count);
    store(values, static_cast<Float16*>(to.data), count);
}

HWY_INLINE void storeOne(float value, AnyPointer to) {
    if (to.element == Element::Float32) return assign(*static_cast<float*>(to.data), value);
    if (to.element == Element::BFloat16) return assign(*static_cast<BFloat16*>(to.data), value);
    assign(*static_cast<Float16*>(to.data), value);
}

/// Each of the two is a plain pointer or an `AnyPointer`.
template <typename From, typename To>
HWY_INLINE void convertValues(From from, int64_t count, To to) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(load(from + at, kLanes), to + at, kLanes);
    if (at < count) store(load(from + at, count - at), to + at, count - at);
}

}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
