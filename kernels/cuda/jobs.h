#pragma once

#include <variant>

#include "kernels/scalar.h"
#include "kernels/summaries.h"

namespace genscope::kernels::cuda {

inline constexpr int kWarpSize = 32;

/// With more vectors than this, cuBLAS is the better at a linear layer, and LibTorch at attention.
inline constexpr int64_t kMostVectors = 8;
inline constexpr int kMostStatePerLane = 8;
inline constexpr int kMostChannelsPerLane = 8;  // of an attention head

/// Activations whose type is known only at run time. A kernel that touches each of them once need not be compiled for
/// every mix of types.
struct Numbers {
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

    GENSCOPE_HOST_DEVICE Numbers from(int64_t first) const {
        return {static_cast<char*>(data) + first * (element == Element::Float32 ? 4 : 2), element};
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

/// As `Vectors`.
struct NumberVectors {
    Numbers first;
    int64_t stride;

    GENSCOPE_HOST_DEVICE Numbers operator[](int64_t index) const { return first.from(index * stride); }
};

/// Where a head's vector lies in [rows, heads, places, head_dim].
struct HeadStrides {
    int64_t row, head, place;

    GENSCOPE_HOST_DEVICE int64_t offset(int64_t atRow, int64_t atHead, int64_t atPlace) const {
        return atRow * row + atHead * head + atPlace * place;
    }
};

/// [rows, queries, count, 2], each a begin and an end. They come in any order, and may overlap.
struct MaskRuns {
    const int64_t* ends;
    int64_t count;

    GENSCOPE_HOST_DEVICE bool shows(int64_t query, int64_t key) const {
        bool seen = false;
        for (int64_t run = query * count; run < (query + 1) * count; ++run)
            seen = seen || (ends[2 * run] <= key && key < ends[2 * run + 1]);
        return seen;
    }
};

/// out = norm(x). With an addend, sum = x + addend and out = norm(sum). Either result may take the place of x.
struct NormJob {
    NumberVectors x, addend, sum, out;
    int64_t count, width, groups;
    const float* weight;
    const float* bias;  // makes it a layer norm
    float epsilon;
};

/// x = curve(x), or with a gate, x × curve(gate).
struct ActivationJob {
    NumberVectors x, gate;
    int64_t count, width;
    Curve curve;
};

struct PaddingJob {
    NumberVectors x;
    int64_t rows, fed, width;
    MaskRuns mask;
};

/// Turns the queries in place, and the keys on their way to `keysTo`. Values, if there are any, go to `valuesTo`.
struct RotationJob {
    NumberVectors queries, keys, values;
    Numbers keysTo, valuesTo;
    HeadStrides to;
    int64_t rows, fed, queryHeads, keyHeads, half, axes;
    const int64_t* positions;  // [axes, rows × fed]
    const float* frequencies;  // [axes, half]
    float scale;
};

/// What each part of the keys adds to each head's attention: its weighted values, its greatest score, and its weights'
/// sum. The weights are exp(score - greatest).
struct AttentionParts {
    float* data;  // [queries, heads, count, head_dim + 2]
    int64_t queries, heads, count, headDim;

    GENSCOPE_HOST_DEVICE float* of(int64_t query, int64_t head, int64_t part) const {
        return data + ((query * heads + head) * count + part) * (headDim + 2);
    }
};

/// The first half of attention, which `AttentionSumJob` ends. Each part is `keysPerPart` keys, a multiple of the warp.
template <typename T>
struct AttentionJob {
    Vectors<T> queries;
    const T* keys;
    const T* values;
    HeadStrides strides;
    int64_t fed, keyCount, keysPerPart;
    int64_t firstQueryHead, queriesPerKv;
    MaskRuns mask;
    float scale;
    AttentionParts parts;
};

struct AttentionSumJob {
    AttentionParts parts;
    NumberVectors out;
};

/// The summaries of many tensors, in one launch.
struct SummariesJob {
    /// As a `SummaryJob`, with the place of its results.
    struct Tensor {
        Numbers values, previous;
        int64_t vectors, width, vectorsPerDigest;
        Summary* summaries;
    };
    static constexpr int kMostTensors = 60;  // a kernel's arguments are at most 4 kB

    Tensor tensors[kMostTensors];  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
    int count;
};
static_assert(sizeof(SummariesJob) <= 4096);

template <typename... T>
using JobOfTypes = std::variant<NormJob, ActivationJob, PaddingJob, RotationJob, AttentionSumJob, SummariesJob,
                                LinearJob<T>..., ConvolutionJob<T>..., ScanJob<T>..., AttentionJob<T>...>;
/// The work of one launch.
using Job = JobOfTypes<float, BFloat16, Float16>;

}  // namespace genscope::kernels::cuda
