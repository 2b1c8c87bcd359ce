#pragma once

#include "kernels/summaries.h"

/// Each queues a kernel, with device pointers in its job, and throws `std::runtime_error` if the launch fails.
namespace genscope::kernels::cuda {

struct Stream {
    int device;
    void* handle;  // a cudaStream_t
};

/// A `LinearJob`, `ConvolutionJob` or `ScanJob` of float, BFloat16 or Float16.
template <typename Job>
void launch(Stream stream, const Job& job);

void summarize(Stream stream, const SummaryJob& job, Summary* summaries);

}  // namespace genscope::kernels::cuda
