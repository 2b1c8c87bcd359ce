#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define GENSCOPE_HOST_DEVICE __host__ __device__
#else
#define GENSCOPE_HOST_DEVICE
#endif

/// The bits of a 16- or 8-bit float as a float32, exactly. The file readers and the kernels, on a GPU too, share these.
namespace genscope {

template <typename To, typename From>
GENSCOPE_HOST_DEVICE To bitsAs(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

GENSCOPE_HOST_DEVICE inline float widenBFloat16(std::uint32_t bits) {
    return bitsAs<float>(bits << 16);
}

/// Exponent and fraction move to their places in a float, and a product corrects the bias, for subnormals too.
GENSCOPE_HOST_DEVICE inline float widenFloat16(std::uint32_t bits) {
    const std::uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13;
    return (bits & 0x7C00U) == 0x7C00U ? bitsAs<float>(moved | 0x7F800000U) : bitsAs<float>(moved) * 0x1p112F;
}

GENSCOPE_HOST_DEVICE inline float widenFloat8E4M3(std::uint32_t bits) {
    const std::uint32_t moved = (bits & 0x80U) << 24 | (bits & 0x7FU) << 20;
    return (bits & 0x7FU) == 0x7FU ? bitsAs<float>(0x7FC00000U) : bitsAs<float>(moved) * 0x1p120F;
}

GENSCOPE_HOST_DEVICE inline float widenFloat8E5M2(std::uint32_t bits) {
    return widenFloat16(bits << 8);
}

}  // namespace genscope
