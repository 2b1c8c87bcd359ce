#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "core/engine/device/device.h"

/// Memory and devices, from LibTorch.
namespace genscope::libtorch {

/// The folder of the LibTorch that is loaded, and that of the one which genscope was built with.
std::filesystem::path loadedFolder();
const char* builtFolder();

/// Loads LibTorch's CUDA half, and gives the number of GPUs. Call it once.
int loadCuda(const std::filesystem::path& library);

/// Throws if the GPU is full, or if this torch has no kernels for it, which only running one shows.
void tryGpu(int index);

std::shared_ptr<void> allocate(Device device, std::int64_t bytes);

struct CudaMemory {
    std::int64_t free, total;
};
CudaMemory cudaMemory(int index);

/// The `cudaStream_t` on which LibTorch queues this thread's work.
void* currentStream(Device device);

/// "2.11.0", "2.11.0+cu130" and "13.0". The last is empty for a torch without CUDA.
std::string version();
std::string fullVersion();
std::string cudaVersion();

}  // namespace genscope::libtorch
