#pragma once

#include <type_traits>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/pointwise.h"
#include "kernels/cuda/ssm.h"

namespace genscope::kernels::cuda {

/// A block for each vector of each tensor.
struct SummariesGrid {
    static constexpr int kLanes = 256;

    SummariesJob job;

    int64_t teams() const {
        int64_t vectors = 0;
        for (int tensor = 0; tensor < job.count; ++tensor) vectors += job.tensors[tensor].vectors;
        return vectors;
    }

    template <typename Team>
    GENSCOPE_HOST_DEVICE void run(const Team& team, int64_t vector) const {
        const SummariesJob::Tensor* tensor = job.tensors;
        for (; vector >= tensor->vectors; ++tensor) vector -= tensor->vectors;
        const Summary sums = team.reduce([&](int lane) { return summarizeLane(*tensor, vector, lane, kLanes); },
                                         [](Summary into, const Summary& other) {
                                             merge(into, other);
                                             return into;
                                         });
        team.each([&](int lane) {
            if (lane == 0) tensor->summaries[vector] = sums;
        });
    }
};

/// Calls `use` with the grid that does a job.
template <typename Use>
struct WithGrid {
    Use use;

    template <typename T>
    void operator()(const LinearJob<T>& job) const {
        withElements(job.element, job.weight, [&](const auto* weight) {
            using W = std::remove_const_t<std::remove_pointer_t<decltype(weight)>>;
            if (job.count == 1) return use(LinearGrid<T, W, 1>{job});
            use(LinearGrid<T, W, 4>{job});
        });
    }
    template <typename T>
    void operator()(const ConvolutionJob<T>& job) const {
        use(ConvolutionGrid<T>{job});
    }
    template <typename T>
    void operator()(const ScanJob<T>& job) const {
        use(ScanGrid<T>{job});
    }
    template <typename T>
    void operator()(const AttentionPartsJob<T>& job) const {
        use(AttentionGrid<T>{job});
    }
    void operator()(const AttentionSumJob& job) const { use(AttentionSumGrid{job}); }
    void operator()(const AddAndNormJob& job) const {
        // One warp would take long over the hidden states of a decode step, and a block would be idle over a head.
        if (job.width / job.groups > 256) return use(NormGrid<512>{job});
        use(NormGrid<kWarpSize>{job});
    }
    void operator()(const ActivationJob& job) const { use(ActivationGrid{job}); }
    void operator()(const PaddingJob& job) const { use(PaddingGrid{job}); }
    void operator()(const RotateAndStoreJob& job) const { use(RotationGrid{job}); }
    void operator()(const SummariesJob& job) const { use(SummariesGrid{job}); }
};

template <typename Use>
void withGrid(const Job& job, Use use) {
    std::visit(WithGrid<Use>{use}, job);
}

}  // namespace genscope::kernels::cuda
