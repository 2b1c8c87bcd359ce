#include <stdexcept>
#include <string>

#include <cuda_runtime.h>

#include "kernels/summaries.h"

namespace genscope::kernels::cuda {
namespace {

/// One block a vector, one thread a lane.
__global__ void summarizeKernel(SummaryJob job, Summary* summaries) {
    __shared__ Summary shares[kLanes];
    const int lane = static_cast<int>(threadIdx.x);
    shares[lane] = summarizeLane(job, blockIdx.x, lane, kLanes);
    for (int half = kLanes / 2; half > 0; half /= 2) {
        __syncthreads();
        if (lane < half) merge(shares[lane], shares[lane + half]);
    }
    if (lane == 0) summaries[blockIdx.x] = shares[0];
}

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

}  // namespace

void summarize(int device, const SummaryJob& job, Summary* summaries) {
    if (job.vectors == 0) return;
    int current = 0;
    check(cudaGetDevice(&current));
    check(cudaSetDevice(device));
    summarizeKernel<<<static_cast<unsigned>(job.vectors), kLanes>>>(job, summaries);
    const cudaError_t launch = cudaGetLastError();
    check(cudaSetDevice(current));
    check(launch);
}

}  // namespace genscope::kernels::cuda
