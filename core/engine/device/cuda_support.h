#pragma once

#include <vector>

#include "core/base/error.h"
#include "core/engine/device/device.h"

/// What this machine has for running on a GPU, and why it cannot if it cannot.
namespace genscope {

struct CudaSupport {
    bool hasGpu = false;  // the driver knows of one, be it of use or not
    int devices = 0;
    std::string problem;  // why there are no devices
    std::string driver;   // the version of CUDA that the driver supports
    Path library;         // LibTorch's CUDA half
};

/// The first call loads LibTorch's CUDA half, if the machine has a GPU.
const CudaSupport& cudaSupport();

/// Empty if it works. Each GPU is tried once, and only when asked, as trying takes some of its memory.
std::string problemOfGpu(int index);

/// Where a model goes if the user names no device: on the first `count` GPUs that are at least half free, else on the
/// freest that work, else on the CPU. Passing over a GPU gives a warning.
std::vector<Device> defaultDevices(int count);

}  // namespace genscope
