#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_map>

#include <cxxabi.h>

#include "tests/gpu/runtime/machine.h"

namespace standin {
namespace {

struct Kernel {
    const char* name;
    const char* code;  // its fat binary
    int number = -1;   // given at its first launch
};

struct Kernels {
    std::mutex mutex;
    std::unordered_map<const void*, Kernel> byStub;
    int launched = 0;
};

/// LibTorch registers its kernels before this library's globals are made.
Kernels& kernels() {
    static auto* const it = new Kernels;
    return *it;
}

struct Configuration {
    dim3 grid, block;
    size_t sharedBytes;
    cudaStream_t stream;
};

thread_local Configuration pushed;

template <typename T>
T readAt(const char* bytes, size_t offset) {
    T value;
    std::memcpy(static_cast<void*>(&value), bytes + offset, sizeof(T));
    return value;
}

/// The latest architecture that it has code for which runs here, or 0. Machine code runs on later GPUs of its own major
/// version, and PTX on all later ones.
int bestCodeIn(const char* fatBinary) {
    int best = 0;
    const std::int64_t architecture = setting("ARCHITECTURE");
    const char* entry = fatBinary + readAt<std::uint16_t>(fatBinary, 6);
    const char* end = entry + readAt<std::uint64_t>(fatBinary, 8);
    for (; entry < end; entry += readAt<std::uint32_t>(entry, 4) + readAt<std::uint64_t>(entry, 8)) {
        const bool isPtx = readAt<std::uint16_t>(entry, 0) == 1;
        const int builtFor = readAt<int>(entry, 28);
        if (builtFor <= architecture && (isPtx || builtFor / 10 == architecture / 10)) best = std::max(best, builtFor);
    }
    return best;
}

std::string demangled(const char* name) {
    const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
    return plain ? plain.get() : name;
}

cudaError_t launch(const void* stub, dim3 grid, dim3 block, size_t sharedBytes) {
    const std::scoped_lock lock(kernels().mutex);
    const auto found = kernels().byStub.find(stub);
    if (found == kernels().byStub.end()) return misuse("a launch of an unknown kernel");
    Kernel& kernel = found->second;
    const size_t threads = size_t{block.x} * block.y * block.z;
    if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
        threads == 0 || threads > 1024 || sharedBytes > sharedMemoryLimit()) {
        return misuse("a bad grid for " + demangled(kernel.name));
    }
    if (kernel.number < 0) {
        if (bestCodeIn(kernel.code) == 0) return fail(cudaErrorNoKernelImageForDevice);
        kernel.number = kernels().launched++;
        report("kernel " + std::to_string(kernel.number) + " " + demangled(kernel.name));
    }
    return enqueue("launch " + std::to_string(kernel.number));
}

}  // namespace
}  // namespace standin

using namespace standin;

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's code calls them by these names
extern "C" {

const void* __cudaRegisterFatBinary(const char* wrapper) {
    return readAt<const char*>(wrapper, 8);
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(const char* fatBinary, const void* stub, char*, const char* name) {
    const std::scoped_lock lock(kernels().mutex);
    kernels().byStub[stub] = {name, fatBinary};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t sharedBytes, cudaStream_t stream) {
    pushed = {grid, block, sharedBytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* sharedBytes, cudaStream_t* stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *sharedBytes = pushed.sharedBytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t sharedBytes, cudaStream_t) {
    return launch(kernel, grid, block, sharedBytes);
}
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void**, size_t sharedBytes, cudaStream_t) {
    return launch(stub, grid, block, sharedBytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* stub, void**) {
    return launch(stub, configuration->gridDim, configuration->blockDim, configuration->dynamicSmemBytes);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
    const bool isTooMuch =
        attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && static_cast<size_t>(value) > sharedMemoryLimit();
    return isTooMuch ? misuse("too much shared memory") : use();
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
    const std::scoped_lock lock(kernels().mutex);
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = attributes->binaryVersion = bestCodeIn(kernels().byStub.at(stub).code);
    return use();
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 2;
    return use();
}
}
