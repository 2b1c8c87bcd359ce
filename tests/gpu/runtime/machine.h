#pragma once

#include <cstdint>
#include <string>

#include <cuda_runtime_api.h>

/// A stand-in for the CUDA runtime, the driver and cuBLAS. Preloaded, it lets the real LibTorch run where there is no
/// GPU. It computes nothing, and writes each event to standard error for tests/gpu/stand_in.py to count.
namespace standin {

/// The value of STAND_IN_`name` in the environment. stand_in.py's `Machine` explains each.
std::int64_t setting(const char* name, std::int64_t otherwise = 0);

void report(const std::string& event);

int currentDevice();

/// Keeps an error for `cudaGetLastError`.
cudaError_t fail(cudaError_t error);

/// A call that a real GPU would have refused, or that would have crashed.
cudaError_t misuse(const std::string& what);

/// Makes the device's context, as the first use of one does. Fails if it is full, or after a device-side assert.
cudaError_t use(int device = currentDevice());

/// Puts an operation in the current device's queue, or in the graph that is being captured.
cudaError_t enqueue(const std::string& event);

/// False after a device-side assert and during a capture, when what is queued is not done.
bool isRunning();

/// The host waits for the current device. That is counted only if something is queued, and ends a capture in failure.
cudaError_t wait();

/// The most shared memory that a block may ask for.
size_t sharedMemoryLimit();

}  // namespace standin
