#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include <sys/mman.h>

#include "tests/gpu/runtime/machine.h"

namespace standin {
namespace {

struct Allocation {
    const char* begin;
    size_t bytes;
    int device;  // -1 for pinned host memory
};

struct Memory {
    std::mutex mutex;
    std::map<const void*, Allocation> allocations;
    std::map<int, size_t> used;
};

/// Never destroyed: LibTorch frees tensors while the process ends.
Memory& memory() {
    static auto* const it = new Memory;
    return *it;
}

/// Otherwise the host faults if it touches device memory, copies move nothing, and a model of any size costs nothing.
bool keepsValues() {
    return setting("KEEPS_VALUES") != 0;
}

std::optional<Allocation> allocationAt(const void* address) {
    const std::scoped_lock lock(memory().mutex);
    const auto after = memory().allocations.upper_bound(address);
    if (after == memory().allocations.begin()) return std::nullopt;
    const Allocation& allocation = std::prev(after)->second;
    return address < allocation.begin + allocation.bytes ? std::optional(allocation) : std::nullopt;
}

bool isOnDevice(const void* address) {
    const auto allocation = allocationAt(address);
    return allocation && allocation->device >= 0;
}

bool fitsDevice(const void* address, size_t bytes) {
    return isOnDevice(address) &&
           static_cast<const char*>(address) + bytes <= allocationAt(address)->begin + allocationAt(address)->bytes;
}

size_t freeBytes() {
    const std::scoped_lock lock(memory().mutex);
    const size_t ofOthers = currentDevice() == 0 ? setting("TAKEN") : 0;
    return setting("MEMORY") - ofOthers - memory().used[currentDevice()];
}

cudaError_t allocate(void** address, size_t bytes, int device) {
    if (const cudaError_t error = use()) return error;
    if (device >= 0 && bytes > freeBytes()) return fail(cudaErrorMemoryAllocation);
    const int access = device < 0 || keepsValues() ? PROT_READ | PROT_WRITE : PROT_NONE;
    *address =
        bytes == 0 ? nullptr : ::mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    const std::scoped_lock lock(memory().mutex);
    memory().allocations[*address] = {static_cast<char*>(*address), bytes, device};
    memory().used[device] += bytes;
    if (device >= 0) report("memory " + std::to_string(device) + " " + std::to_string(memory().used[device]));
    return cudaSuccess;
}

cudaError_t release(void* address) {
    if (address == nullptr) return use();
    const auto allocation = allocationAt(address);
    if (!allocation || allocation->begin != address) return misuse("a free of what was not allocated");
    const cudaError_t waited = wait();
    const std::scoped_lock lock(memory().mutex);
    ::munmap(address, allocation->bytes);
    memory().allocations.erase(address);
    memory().used[allocation->device] -= allocation->bytes;
    return waited;
}

void fillWithNoise(void* to, size_t bytes) {
    static unsigned state = 1;
    for (size_t at = 0; at < bytes; ++at) static_cast<unsigned char*>(to)[at] = (state = state * 69069 + 1) >> 26;
}

}  // namespace
}  // namespace standin

using namespace standin;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
    return allocate(address, bytes, currentDevice());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    return allocate(address, bytes, -1);
}

cudaError_t cudaFree(void* address) {
    return release(address);
}

cudaError_t cudaFreeHost(void* address) {
    return release(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = freeBytes();
    *total = setting("MEMORY");
    return use();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    *attributes = {};
    if (const auto allocation = allocationAt(address)) {
        attributes->type = allocation->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = std::max(allocation->device, 0);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    if (bytes == 0) return use();
    const bool reads = kind == cudaMemcpyDefault ? isOnDevice(from) : (kind & cudaMemcpyDeviceToHost) != 0;
    const bool writes = kind == cudaMemcpyDefault ? isOnDevice(to) : (kind & cudaMemcpyHostToDevice) != 0;
    if ((reads ? !fitsDevice(from, bytes) : isOnDevice(from)) || (writes ? !fitsDevice(to, bytes) : isOnDevice(to)))
        return misuse("a copy outside its memory");
    const char* direction = !writes ? "to_host" : reads ? "within" : "to_device";
    if (const cudaError_t error = enqueue(std::string("copy ") + direction + " " + std::to_string(bytes))) return error;
    if (keepsValues()) {
        if (isRunning()) std::memmove(to, from, bytes);
    } else if (!writes && setting("NOISE") != 0) {
        fillWithNoise(to, bytes);
    } else if (!writes) {
        std::memset(to, 0, bytes);
    }
    // Only pinned memory can be written while the host goes on.
    return writes || allocationAt(to) ? cudaSuccess : standin::wait();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
    return error != cudaSuccess ? error : standin::wait();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
    if (bytes == 0) return use();
    if (!fitsDevice(to, bytes)) return misuse("a fill outside its memory");
    if (keepsValues()) std::memset(to, value, bytes);
    return enqueue("fill");
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, nullptr);
}
}
