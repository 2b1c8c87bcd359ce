#pragma once

#include "kernels/cuda/jobs.h"

namespace genscope::kernels::cuda {

struct Stream {
    int device;
    void* handle;  // a cudaStream_t
};

/// Queues a job that has device pointers. Throws `std::runtime_error` if the launch fails.
void launch(Stream stream, const Job& job);

/// Does a job that has host pointers with the same code, lane by lane. It is slow, and serves to test the kernels.
void runOnHost(const Job& job);

}  // namespace genscope::kernels::cuda
