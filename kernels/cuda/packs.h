#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/cuda/team.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

/// Eight neighbouring values, which a lane reads with one wide load.
namespace genscope::kernels::cuda {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for device code

inline constexpr int kPack = 8;

struct Floats {
    float values[kPack];

    GENSCOPE_HOST_DEVICE float operator[](int index) const { return values[index]; }
};

/// As words, since a GPU would first spread narrower values over registers of their own.
template <typename E>
struct alignas(kPack * sizeof(E)) Pack {
    std::uint32_t words[kPack * sizeof(E) / 4];

    GENSCOPE_HOST_DEVICE static Pack at(const E* data, int index) {
#ifdef __CUDA_ARCH__
        return reinterpret_cast<const Pack*>(data)[index];
#else
        Pack pack;
        std::memcpy(&pack, data + (int64_t{index} * kPack), sizeof pack);
        return pack;
#endif
    }

    GENSCOPE_HOST_DEVICE Floats widened() const {
        Floats wide;
        GENSCOPE_UNROLL
        for (int pair = 0; pair < kPack / 2; ++pair)
            widenPair(pair, wide.values[2 * int64_t{pair}], wide.values[2 * pair + 1]);
        return wide;
    }

    /// A GPU has instructions for most types. The kernels' trial on first use holds those to LibTorch.
    GENSCOPE_HOST_DEVICE void widenPair(int pair, float& first, float& second) const {
        if constexpr (sizeof(E) == 4) {
            first = bitsAs<float>(words[2 * pair]);
            second = bitsAs<float>(words[2 * pair + 1]);
        } else {
            const std::uint32_t both = sizeof(E) == 2 ? words[pair] : words[pair / 2] >> (pair % 2 * 16);
            if constexpr (std::is_same_v<E, BFloat16>) {
                first = bitsAs<float>(both << 16U);
                second = bitsAs<float>(both & 0xFFFF0000U);
#ifdef __CUDA_ARCH__
            } else if constexpr (sizeof(E) == 2 || __CUDA_ARCH__ >= 890) {
                __half2_raw halves;
                memcpy(&halves, &both, sizeof both);
                constexpr auto kKind = std::is_same_v<E, Float8E4M3> ? __NV_E4M3 : __NV_E5M2;
                if (sizeof(E) == 1) halves = __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(both), kKind);
                first = __low2float(halves);
                second = __high2float(halves);
#endif
            } else {
                using Bits = decltype(E::bits);
                first = toFloat(E{static_cast<Bits>(both)});
                second = toFloat(E{static_cast<Bits>(both >> (8 * sizeof(E)))});
            }
        }
    }
};

template <typename E>
GENSCOPE_HOST_DEVICE bool isAligned(const E* data) {
    return reinterpret_cast<std::uintptr_t>(data) % sizeof(Pack<E>) == 0;
}

GENSCOPE_HOST_DEVICE inline float plusProduct(float sum, const Floats& a, const Floats& b) {
    GENSCOPE_UNROLL
    for (int k = 0; k < kPack; ++k) sum += a[k] * b[k];
    return sum;
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace genscope::kernels::cuda
