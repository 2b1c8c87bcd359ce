#include <climits>
#include <stdexcept>
#include <string>

#include <cuda_runtime.h>

#include "kernels/cuda/grids.h"
#include "kernels/cuda/launch.h"

namespace genscope::kernels::cuda {
namespace {

/// A warp as one of its threads sees it.
struct DeviceWarp {
    template <typename Value>
    struct Own {
        Value value;

        __host__ __device__ Value& operator[](int) { return value; }
    };

    int lane;

    template <typename Work>
    __host__ __device__ void each(Work work) const {
        work(lane);
    }

    template <typename Work>
    __host__ __device__ float sum(Work work) const {
        float total = work(lane);
#ifdef __CUDA_ARCH__
        for (int apart = kWarpSize / 2; apart > 0; apart /= 2) total += __shfl_xor_sync(0xFFFFFFFFU, total, apart);
#endif
        return total;
    }
};

template <typename Grid>
__global__ void gridKernel(Grid grid) {
    const int thread = static_cast<int>(threadIdx.x);
    runWarp(grid, DeviceWarp{thread % kWarpSize}, blockIdx.x, thread / kWarpSize);
}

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

template <typename... Arguments>
void start(Stream stream, int64_t blocks, int threads, void (*kernel)(Arguments...), Arguments... arguments) {
    if (blocks == 0) return;
    if (blocks > INT_MAX) check(cudaErrorInvalidConfiguration);
    // The device is not put back, as setting one makes a context there. LibTorch sets its own before each op.
    check(cudaSetDevice(stream.device));
    kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
    check(cudaGetLastError());
}

}  // namespace

template <typename Job>
void launch(Stream stream, const Job& job) {
    withGrid(job, [&](auto grid) {
        start(stream, blocksOf(grid), kWarpsPerBlock * kWarpSize, gridKernel<decltype(grid)>, grid);
    });
}

#define GENSCOPE_LAUNCHES_FOR(T)                            \
    template void launch(Stream, const LinearJob<T>&);      \
    template void launch(Stream, const ConvolutionJob<T>&); \
    template void launch(Stream, const ScanJob<T>&)

GENSCOPE_LAUNCHES_FOR(float);
GENSCOPE_LAUNCHES_FOR(BFloat16);
GENSCOPE_LAUNCHES_FOR(Float16);

void summarize(Stream stream, const SummaryJob& job, Summary* summaries) {
    start(stream, job.vectors, kLanes, summarizeKernel, job, summaries);
}

}  // namespace genscope::kernels::cuda
