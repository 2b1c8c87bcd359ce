#pragma once

#include "kernels/cuda/jobs.h"

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define GENSCOPE_UNROLL _Pragma("unroll")
#define GENSCOPE_UNROLL_BY_4 _Pragma("unroll 4")
#else
#define GENSCOPE_UNROLL
#define GENSCOPE_UNROLL_BY_4
#endif

/// The CUDA kernels are written once for host and device, each as a grid. A grid says how many teams it needs, how many
/// lanes a team has (`kLanes`, one warp or a whole block), and what one team does. It sees the lanes only through these
/// members of the team, so the host can run the same code by looping over them:
///
///   each(work)             calls work(lane) in every lane
///   reduce(work, combine)  gives every lane the combination of all lanes' work(lane)
///   Own<Value>             a value that each lane keeps, as own[lane]
///   ofLane(own, other)     another lane's float, in a team of one warp. All its lanes must ask together
///
/// Nothing orders the lanes' writes to memory, so no lane may read what another writes.
namespace genscope::kernels::cuda {

template <typename Team, typename Work>
GENSCOPE_HOST_DEVICE float sumOver(const Team& team, Work work) {
    return team.reduce(work, [](float a, float b) { return a + b; });
}

/// It passes over a NaN.
template <typename Team, typename Work>
GENSCOPE_HOST_DEVICE float maxOver(const Team& team, Work work) {
    return team.reduce(work, [](float a, float b) { return fmaxf(a, b); });
}

GENSCOPE_HOST_DEVICE inline int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

GENSCOPE_HOST_DEVICE inline int64_t greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

}  // namespace genscope::kernels::cuda
