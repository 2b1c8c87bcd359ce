#include "tests/gpu/runtime/machine.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <unistd.h>

namespace standin {
namespace {

constexpr int kMostDevices = 8;

struct Gpu {
    std::atomic<bool> hasContext, isBusy;
};

std::array<Gpu, kMostDevices> gpus;
std::atomic<bool> hasStopped, hasAsserted;
std::atomic<int> waits;
std::atomic<cudaStreamCaptureStatus> capture;
thread_local int current = 0;
thread_local cudaError_t lastError = cudaSuccess;

int driverVersion() {
    return static_cast<int>(setting("DRIVER", CUDART_VERSION));
}

cudaError_t newHandle(auto* handle) {
    static std::atomic<std::uintptr_t> made{0x1000};
    const std::uintptr_t value = made += 0x10;
    std::memcpy(static_cast<void*>(handle), &value, sizeof(value));
    return use();
}

}  // namespace

std::int64_t setting(const char* name, std::int64_t otherwise) {
    const char* value = std::getenv((std::string("STAND_IN_") + name).c_str());
    return value == nullptr ? otherwise : std::stoll(value);
}

void report(const std::string& event) {
    const std::string line = "stand-in: " + event + "\n";
    if (::write(STDERR_FILENO, line.data(), line.size()) < 0) std::abort();
}

int currentDevice() {
    return current;
}

cudaError_t fail(cudaError_t error) {
    return lastError = error;
}

cudaError_t misuse(const std::string& what) {
    report("misuse " + what);
    return fail(cudaErrorInvalidValue);
}

cudaError_t use(int device) {
    if (hasAsserted) return fail(cudaErrorAssert);
    if (gpus.at(device).hasContext) return cudaSuccess;
    if (device < setting("FULL")) return fail(cudaErrorMemoryAllocation);
    if (!gpus[device].hasContext.exchange(true)) report("context " + std::to_string(device));
    return cudaSuccess;
}

cudaError_t enqueue(const std::string& event) {
    if (const cudaError_t error = use()) return error;
    if (capture == cudaStreamCaptureStatusInvalidated) return fail(cudaErrorStreamCaptureInvalidated);
    if (capture == cudaStreamCaptureStatusActive) {
        report("captured");
    } else {
        gpus[current].isBusy = true;
        report(event);
    }
    return cudaSuccess;
}

bool isRunning() {
    return !hasStopped && capture == cudaStreamCaptureStatusNone;
}

cudaError_t wait() {
    if (hasStopped) hasAsserted = true;
    if (const cudaError_t error = use()) return error;
    if (capture != cudaStreamCaptureStatusNone) {
        capture = cudaStreamCaptureStatusInvalidated;
        report("misuse a wait during a capture");
        return fail(cudaErrorStreamCaptureUnsupported);
    }
    if (gpus[current].isBusy.exchange(false)) {
        ++waits;
        report("wait");
    }
    return cudaSuccess;
}

size_t sharedMemoryLimit() {
    const std::int64_t architecture = setting("ARCHITECTURE");
    return size_t{1024} * (architecture == 90 ? 227 : architecture == 80 ? 163 : 99);
}

}  // namespace standin

using namespace standin;

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations
extern "C" {

/// For a test to call where a kernel would have asserted. No later copy is made, and every call fails: at once, or if
/// the host is far ahead of the GPU, from its next wait on.
void standInAssert(int isSeenAtOnce) {
    hasStopped = true;
    hasAsserted = isSeenAtOnce != 0;
}

int standInWaits() {
    return waits;
}

cudaError_t cudaGetDeviceCount(int* count) {
    *count = 0;
    if (driverVersion() / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
    *count = static_cast<int>(setting("DEVICES"));
    return *count == 0 ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= setting("DEVICES")) return fail(cudaErrorInvalidDevice);
    if (const cudaError_t error = gpus.at(device).hasContext ? cudaSuccess : use(device)) return error;
    current = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    const auto architecture = static_cast<int>(setting("ARCHITECTURE"));
    cudaDeviceProp& it = *properties = {};
    ("stand-in sm_" + std::to_string(architecture)).copy(it.name, sizeof(it.name) - 1);
    it.major = architecture / 10;
    it.minor = architecture % 10;
    it.pciBusID = device;
    it.totalGlobalMem = setting("MEMORY");
    it.multiProcessorCount = 108;
    it.warpSize = 32;
    it.maxThreadsPerBlock = it.maxThreadsDim[0] = it.maxThreadsDim[1] = 1024;
    it.maxThreadsDim[2] = 64;
    it.maxThreadsPerMultiProcessor = architecture == 80 || architecture == 90 ? 2048 : 1536;
    it.maxBlocksPerMultiProcessor = 24;
    it.maxGridSize[0] = INT32_MAX;
    it.maxGridSize[1] = it.maxGridSize[2] = 65535;
    it.regsPerBlock = it.regsPerMultiprocessor = 65536;
    it.sharedMemPerBlock = 48 << 10;
    it.sharedMemPerBlockOptin = sharedMemoryLimit();
    it.sharedMemPerMultiprocessor = sharedMemoryLimit() + 1024;
    it.l2CacheSize = 40 << 20;
    it.unifiedAddressing = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    cudaDeviceProp it;
    cudaGetDeviceProperties(&it, device);
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = it.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = it.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = it.multiProcessorCount; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = it.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = it.maxThreadsPerBlock; break;
        case cudaDevAttrWarpSize: *value = it.warpSize; break;
        case cudaDevAttrMaxGridDimX: *value = it.maxGridSize[0]; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = static_cast<int>(it.sharedMemPerBlock); break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = static_cast<int>(it.sharedMemPerBlockOptin); break;
        default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = driverVersion();
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() {
    return hasAsserted ? cudaErrorAssert : lastError;
}

cudaError_t cudaGetLastError() {
    const cudaError_t error = std::exchange(lastError, cudaSuccess);
    return hasAsserted ? cudaErrorAssert : error;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return use();
}

#define ANSWER(declaration, answer) \
    cudaError_t declaration {       \
        return answer;              \
    }

ANSWER(cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int), newHandle(stream))
ANSWER(cudaStreamDestroy(cudaStream_t), cudaSuccess)
ANSWER(cudaStreamQuery(cudaStream_t), use())
ANSWER(cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned), use())
ANSWER(cudaEventCreateWithFlags(cudaEvent_t* event, unsigned), newHandle(event))
ANSWER(cudaEventDestroy(cudaEvent_t), cudaSuccess)
ANSWER(cudaEventQuery(cudaEvent_t), use())
ANSWER(cudaEventRecord(cudaEvent_t, cudaStream_t), use())
ANSWER(cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned), use())
ANSWER(cudaEventSynchronize(cudaEvent_t), standin::wait())
ANSWER(cudaStreamSynchronize(cudaStream_t), standin::wait())
ANSWER(cudaDeviceSynchronize(), standin::wait())
ANSWER(cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*), cudaSuccess)
ANSWER(cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long), newHandle(runnable))
ANSWER(cudaGraphLaunch(cudaGraphExec_t, cudaStream_t), enqueue("replay"))
ANSWER(cudaGraphDestroy(cudaGraph_t), cudaSuccess)
ANSWER(cudaGraphExecDestroy(cudaGraphExec_t), cudaSuccess)

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    capture = cudaStreamCaptureStatusActive;
    return use();
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    const bool isWhole = capture.exchange(cudaStreamCaptureStatusNone) == cudaStreamCaptureStatusActive;
    return isWhole ? newHandle(graph) : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    *status = capture;
    return use();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
    if (id != nullptr) *id = 1;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
    *count = 1;
    return cudaSuccess;
}

// The driver. This library bears its name, so a program that opens the driver gets these.

int cuInit(unsigned) {
    return setting("DEVICES") == 0 ? cudaErrorNoDevice : cudaSuccess;
}

int cuDriverGetVersion(int* version) {
    return cudaDriverGetVersion(version);
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* isActive) {
    *flags = 0;
    *isActive = gpus.at(device).hasContext ? 1 : 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
    *context = &gpus.at(device);
    return use(device);
}

int cuCtxGetCurrent(void** context) {
    *context = gpus[current].hasContext ? &gpus[current] : nullptr;
    return 0;
}

int cuCtxSetCurrent(void*) {
    return 0;
}
}
// NOLINTEND(bugprone-macro-parentheses)
