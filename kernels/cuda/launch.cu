#include <climits>
#include <stdexcept>
#include <string>

#include <cuda_runtime.h>

#include "kernels/cuda/grids.h"
#include "kernels/cuda/launch.h"

namespace genscope::kernels::cuda {
namespace {

constexpr unsigned kAllLanes = 0xFFFFFFFFU;

/// A team as one of its threads sees it. Its members are for the host too only because the grids' are.
template <int Lanes>
struct DeviceTeam {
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

    template <typename Work, typename Combine>
    __host__ __device__ auto reduce(Work work, Combine combine) const -> decltype(work(0)) {
        auto total = work(lane);
#ifdef __CUDA_ARCH__
        for (int apart = kWarpSize / 2; apart > 0; apart /= 2) total = combine(total, ofPartner(total, apart));
        if constexpr (Lanes > kWarpSize) {
            __shared__ decltype(total) ofWarps[Lanes / kWarpSize];
            __syncthreads();  // the last reduction may still be reading them
            if (lane % kWarpSize == 0) ofWarps[lane / kWarpSize] = total;
            __syncthreads();
            total = ofWarps[0];
            for (int warp = 1; warp < Lanes / kWarpSize; ++warp) total = combine(total, ofWarps[warp]);
        }
#endif
        return total;
    }

    __host__ __device__ float ofLane(const Own<float>& own, [[maybe_unused]] int other) const {
        static_assert(Lanes == kWarpSize);
#ifdef __CUDA_ARCH__
        return __shfl_sync(kAllLanes, own.value, other);
#else
        return own.value;
#endif
    }

    /// The value of the lane whose number differs in the bit `apart`.
    template <typename Value>
    __device__ static Value ofPartner(Value value, int apart) {
        static_assert(sizeof(Value) % sizeof(unsigned) == 0);
        unsigned words[sizeof(Value) / sizeof(unsigned)];
        memcpy(words, &value, sizeof value);
        for (unsigned& word : words) word = __shfl_xor_sync(kAllLanes, word, apart);
        memcpy(&value, words, sizeof value);
        return value;
    }
};

/// A team that waits at barriers has a block to itself.
template <typename Grid>
constexpr int kMostTeamsPerBlock = Grid::kLanes == kWarpSize ? 4 : 1;

template <typename Grid>
__global__ __launch_bounds__(kMostTeamsPerBlock<Grid>* Grid::kLanes) void gridKernel(const __grid_constant__ Grid grid,
                                                                                     int64_t teams) {
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t team = int64_t{blockIdx.x} * (blockDim.x / Grid::kLanes) + thread / Grid::kLanes;
    if (team < teams) grid.run(DeviceTeam<Grid::kLanes>{thread % Grid::kLanes}, team);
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

void launch(Stream stream, const Job& job) {
    withGrid(job, [&](auto grid) {
        using Grid = decltype(grid);
        // A block stays on one multiprocessor, so only blocks of one team spread a small grid over them all.
        constexpr int64_t kFewTeams = 1024;
        const int perBlock = grid.teams() < kFewTeams ? 1 : kMostTeamsPerBlock<Grid>;
        start(stream, ceilDiv(grid.teams(), perBlock), perBlock * Grid::kLanes, gridKernel<Grid>, grid, grid.teams());
    });
}

}  // namespace genscope::kernels::cuda
