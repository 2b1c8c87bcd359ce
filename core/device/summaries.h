#pragma once

#include <vector>

#include "core/device/workspace.h"
#include "kernels/summaries.h"

namespace genscope {

using kernels::Summary;

/// One summary for each `width` values of `x`, taken on its own device where a kernel is at hand.
/// `previous` is optional; see `kernels::SummaryJob`.
std::vector<Summary> summarize(const Tensor& x, int64_t width, Workspace& workspace, int64_t vectorsPerDigest = 1,
                               const Tensor& previous = {});

/// Of a whole tensor, of floats or integers.
std::uint64_t digestOf(const Tensor& x, Workspace& workspace);

/// Whether the CUDA kernel was built, runs on this GPU, and agrees with the host. Tried once for each GPU.
bool cudaSummariesWork(Device device);

}  // namespace genscope
