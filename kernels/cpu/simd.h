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
// For a lambda that takes or holds vectors.
#define GENSCOPE_INLINED HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using V = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

/// The values in a line of the cache.
template <typename T>
inline constexpr int64_t kLine = 64 / sizeof(T);

HWY_INLINE V all(float value) {
    return hn::Set(Floats(), value);
}

HWY_INLINE V load(const float* from) {
    return hn::LoadU(Floats(), from);
}

HWY_INLINE void store(V values, float* to) {
    hn::StoreU(values, Floats(), to);
}

HWY_INLINE float sumOf(V values) {
    return hn::GetLane(hn::SumOfLanes(Floats(), values));
}

HWY_INLINE hn::Vec<Words> bitsOf(V values) {
    return hn::BitCast(Words(), values);
}

/// Highway's own loses NaNs, which a debugger must show, and does not overflow to infinity.
HWY_INLINE V exponential(V x) {
    const V inRange = hn::IfThenZeroElse(x < all(-87), hn::Exp(Floats(), hn::Max(x, all(-87))));
    return hn::IfThenElse(x < all(88), inRange, x * all(HUGE_VALF));
}

}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
