#pragma once

#include "kernels/scalar.h"

/// Jobs whose activations have a type that is known only at run time, so that their kernels need not be compiled for
/// every mix of types.
namespace genscope::kernels {

struct AnyPointer {
    void* data;
    Element element;  // Float32, BFloat16 or Float16

    GENSCOPE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

    GENSCOPE_HOST_DEVICE float operator[](int64_t index) const {
        if (element == Element::BFloat16) return toFloat(static_cast<const BFloat16*>(data)[index]);
        if (element == Element::Float16) return toFloat(static_cast<const Float16*>(data)[index]);
        return static_cast<const float*>(data)[index];
    }

    /// Returns the value as it was rounded.
    GENSCOPE_HOST_DEVICE float set(int64_t index, float value) const {
        if (element == Element::BFloat16) return setAs<BFloat16>(index, value);
        if (element == Element::Float16) return setAs<Float16>(index, value);
        return setAs<float>(index, value);
    }

    GENSCOPE_HOST_DEVICE AnyPointer operator+(int64_t count) const {
        return {static_cast<char*>(data) + count * (element == Element::Float32 ? 4 : 2), element};
    }

private:
    template <typename T>
    GENSCOPE_HOST_DEVICE float setAs(int64_t index, float value) const {
        T rounded{};
        assign(rounded, value);
        static_cast<T*>(data)[index] = rounded;
        return toFloat(rounded);
    }
};

/// `Vectors` of one of those types.
struct AnyVectors {
    AnyPointer first;
    int64_t stride;

    GENSCOPE_HOST_DEVICE AnyPointer operator[](int64_t index) const { return first + index * stride; }
    GENSCOPE_HOST_DEVICE bool isGiven() const { return first.data != nullptr; }
    template <typename T>
    GENSCOPE_HOST_DEVICE Vectors<T> as() const {
        return {static_cast<T*>(first.data), stride};
    }
};

/// `count` vectors of `width` values, changed in place, and as many that go with them.
struct PairJob {
    AnyVectors x, y;
    int64_t count, width;
};

struct NormJob {
    AnyVectors x, out;
    int64_t count, width, groups;
    const float* weight;
    const float* bias;  // makes it a layer norm
    float epsilon;
};

struct RotationJob {
    AnyVectors queries, keys;
    int64_t count, queryHeads, keyHeads, half, axes;
    const int64_t* positions;  // [axes, count]
    const float* frequencies;  // [axes, half]
    float scale;
};

/// [rows, kv_heads, keys, head_dim], with any strides but the last.
struct KvView {
    AnyPointer first;
    int64_t rowStride, headStride, keyStride;

    GENSCOPE_HOST_DEVICE AnyVectors of(int64_t row, int64_t head) const {
        return {first + (row * rowStride + head * headStride), keyStride};
    }
};

/// Queries, keys and values are of one type.
struct AttentionJob {
    AnyVectors queries, out;
    KvView keys, values;
    int64_t rows, fed, heads, headDim, keyCount;
    int64_t firstQueryHead, queriesPerKv;
    const int64_t* runs;  // [rows, fed, runCount, 2], in any order; they may overlap, or pass the keys' ends
    int64_t runCount;
    float scale;
};

}  // namespace genscope::kernels
