#include "core/engine/device/torch/runtime.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include "core/engine/device/torch/bridge.h"

namespace genscope::libtorch {
namespace {

/// The allocator keeps what is freed, and a cache that grows frees ever larger blocks that nothing will fit again.
void releaseIdleMemory(int index) {
    constexpr std::int64_t kMostIdleBytes = std::int64_t{192} << 20;
    c10::DeviceAllocator* allocator = c10::getDeviceAllocator(at::kCUDA);
    const auto statistics = allocator->getDeviceStats(static_cast<c10::DeviceIndex>(index));
    if (statistics.reserved_bytes[0].current - statistics.allocated_bytes[0].current > kMostIdleBytes)
        allocator->emptyCache();
}

}  // namespace

std::filesystem::path loadedFolder() {
    Dl_info library{};
    ::dladdr(reinterpret_cast<void*>(&at::globalContext), &library);
    return std::filesystem::path(library.dli_fname).parent_path();
}

// Making a path here would have the compiler cut the text into pieces, which a tool that relocates programs cannot
// find.
const char* builtFolder() {
    return GENSCOPE_TORCH_LIBRARIES;
}

int loadCuda(const std::filesystem::path& library) {
    if (::dlopen(library.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) throw std::runtime_error(::dlerror());
    // cuDNN's attention plans anew for each number of keys, and needs libraries that only Python's torch loads.
    at::globalContext().setSDPUseCuDNN(false);
    // Some containers turn TF32 on, whose rounding is as coarse as float16's.
    at::globalContext().setAllowTF32CuBLAS(false);
    at::globalContext().setAllowTF32CuDNN(false);
    return guarded([] {
        // Otherwise a cache takes part of a large block that attention has freed, and the rest can never be released.
        if (c10::CachingAllocator::getAllocatorSettings().empty())
            c10::CachingAllocator::setAllocatorSettings("max_split_size_mb:24");
        return at::detail::getCUDAHooks().deviceCount();
    });
}

void tryGpu(int index) {
    guarded([&] { at::ones({1}, physical({true, index})).cpu(); });
}

std::shared_ptr<void> allocate(Device device, std::int64_t bytes) {
    constexpr std::int64_t kLargeBytes = std::int64_t{4} << 20;
    return guarded([&] {
        const auto options = at::TensorOptions(at::kByte).device(physical(device));
        const auto owner = std::make_shared<at::Tensor>(at::empty({bytes}, options));
        if (device.isCuda && bytes >= kLargeBytes) releaseIdleMemory(device.index);
        return std::shared_ptr<void>(owner, owner->data_ptr());
    });
}

CudaMemory cudaMemory(int index) {
    return guarded([&] {
        c10::DeviceAllocator* allocator = c10::getDeviceAllocator(at::kCUDA);
        allocator->emptyCache();
        const auto [free, total] = allocator->getMemoryInfo(static_cast<c10::DeviceIndex>(index));
        return CudaMemory{static_cast<std::int64_t>(free), static_cast<std::int64_t>(total)};
    });
}

void* currentStream(Device device) {
    return guarded(
        [&] { return c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(physical(device)).native_handle(); });
}

std::string version() {
    return GENSCOPE_TORCH_VERSION;
}

std::string fullVersion() {
    return GENSCOPE_TORCH_FULL_VERSION;
}

std::string cudaVersion() {
    return GENSCOPE_TORCH_CUDA;
}

}  // namespace genscope::libtorch
