#pragma once

#include <variant>

#include "kernels/any_type.h"
#include "kernels/summaries.h"

namespace genscope::kernels::cuda {

inline constexpr int kWarpSize = 32;

/// With more vectors than this, cuBLAS is the better at a linear layer, and LibTorch at attention.
inline constexpr int64_t kMostVectors = 8;
inline constexpr int kMostStatePerLane = 8;
inline constexpr int kMostChannelsPerLane = 8;  // of an attention head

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

/// With an addend, sum = x + addend and out = norm(sum). Either result may take the place of x.
struct AddAndNormJob : NormJob {
    AnyVectors addend, sum;
};

/// x = curve(x), or with y, x × curve(y).
struct ActivationJob : PairJob {
    Curve curve;
};

struct PaddingJob {
    AnyVectors x;
    int64_t rows, fed, width;
    MaskRuns mask;
};

/// Turns the queries in place, and the keys on their way to `keysTo`. Values, if there are any, go to `valuesTo`.
struct RotateAndStoreJob : RotationJob {
    AnyVectors values;
    KvView keysTo, valuesTo;
    int64_t fed;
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
struct AttentionPartsJob : AttentionJob {
    int64_t keysPerPart;
    AttentionParts parts;
};

struct AttentionSumJob {
    AttentionParts parts;
    AnyVectors out;
};

/// The summaries of many tensors, in one launch.
struct SummariesJob {
    /// As a `SummaryJob`, with the place of its results.
    struct Tensor {
        AnyPointer values, previous;
        int64_t vectors, width, vectorsPerDigest;
        Summary* summaries;
    };
    static constexpr int kMostTensors = 60;  // a kernel's arguments are at most 4 kB

    Tensor tensors[kMostTensors];  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
    int count;
};
static_assert(sizeof(SummariesJob) <= 4096);

template <typename... T>
using JobOfTypes =
    std::variant<AddAndNormJob, ActivationJob, PaddingJob, RotateAndStoreJob, AttentionSumJob, SummariesJob,
                 LinearJob<T>..., ConvolutionJob<T>..., ScanJob<T>..., AttentionPartsJob<T>...>;
/// The work of one launch.
using Job = JobOfTypes<float, BFloat16, Float16>;

}  // namespace genscope::kernels::cuda
