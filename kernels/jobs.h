#pragma once

#include <cstdint>

#include "core/base/widen.h"

/// What the kernels are asked to do, as pointers and sizes. core/engine/device/ops.h says what each op means. `T` is
/// the type of the activations; sums and SSM states are always float32.
namespace genscope::kernels {

using std::int64_t;

struct BFloat16 {
    std::uint16_t bits;
};
struct Float16 {
    std::uint16_t bits;
};
struct Float8E4M3 {
    std::uint8_t bits;
};
struct Float8E5M2 {
    std::uint8_t bits;
};

enum class Element : std::uint8_t { Float32, BFloat16, Float16, Float8E4M3, Float8E5M2 };

enum class Curve : std::uint8_t { Silu, Gelu, GeluTanh, Relu, ReluSquared, Tanh };

/// Calls `use` with `data` as a pointer to its real type.
template <typename Use>
void withElements(Element element, const void* data, Use use) {
    switch (element) {
        case Element::Float32: return use(static_cast<const float*>(data));
        case Element::BFloat16: return use(static_cast<const BFloat16*>(data));
        case Element::Float16: return use(static_cast<const Float16*>(data));
        case Element::Float8E4M3: return use(static_cast<const Float8E4M3*>(data));
        case Element::Float8E5M2: return use(static_cast<const Float8E5M2*>(data));
    }
}

GENSCOPE_HOST_DEVICE constexpr int64_t ceilDiv(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

/// Contiguous vectors, `stride` apart. A batch's are numbered row × fed + index.
template <typename T>
struct Vectors {
    T* data;
    int64_t stride;

    GENSCOPE_HOST_DEVICE T* operator[](int64_t index) const { return data + index * stride; }
};

template <typename T>
struct LinearJob {
    Vectors<T> x, out;
    int64_t count, inputs, outputs;
    const void* weight;
    Element element;
    int64_t weightStride;
    bool transposed;  // stored as [inputs, outputs]
    float scale;
    const float* bias;  // optional
};

template <typename T>
struct ConvolutionJob {
    Vectors<T> x, out;
    int64_t rows, fed, channels, taps;
    const float* weight;  // [channels, taps]
    const float* bias;    // optional
    const T* windowBefore;
    T* windowAfter;

    /// The input at `index` of a row, where the window lies before 0.
    GENSCOPE_HOST_DEVICE const T* input(int64_t row, int64_t index) const {
        return index >= 0 ? x[row * fed + index] : windowBefore + ((row + 1) * (taps - 1) + index) * channels;
    }
};

template <typename T>
struct ScanJob {
    Vectors<T> x, step, b, c, out;
    int64_t rows, fed, heads, headDim, groups, stateSize;
    const float* decayRate;
    bool ratePerState;  // [heads, state], and not [heads]
    const float* skip;
    const float* stepBias;  // optional
    float minStep, maxStep;
    const float* stateBefore;
    float* stateAfter;
};

}  // namespace genscope::kernels
