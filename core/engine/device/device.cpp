#include "core/engine/device/device.h"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>

#include "core/base/error.h"
#include "core/base/host_memory.h"
#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/cuda_support.h"
#include "core/engine/device/torch/runtime.h"

namespace genscope {

Device Device::parse(const std::string& name) {
    const size_t colon = name.find(':');
    const std::string kind = name.substr(0, colon);
    Device device{.isCuda = kind == "cuda"};
    bool valid = device.isCuda || kind == "cpu";
    if (colon != std::string::npos) {
        const auto parsed = std::from_chars(name.data() + colon + 1, name.data() + name.size(), device.index);
        valid = valid && parsed.ec == std::errc() && parsed.ptr == name.data() + name.size() && device.index >= 0;
    }
    if (!valid) throw InputError(name, "not a device; use cpu:N or cuda:N");
    if (device.isCuda && device.index >= cudaDeviceCount()) {
        const int count = cudaDeviceCount();
        throw InputError(name, count == 0 ? "no GPU is available: " + cudaSupport().problem
                                          : fmt::format("no such GPU; the last one here is cuda:{}", count - 1));
    }
    if (const std::string problem = device.isCuda ? problemOfGpu(device.index) : ""; !problem.empty())
        throw InputError(name, "this GPU cannot be used: " + problem);
    return device;
}

std::string Device::name() const {
    return (isCuda ? "cuda:" : "cpu:") + std::to_string(index);
}

std::string cuda::whyNoGpu() {
    return cudaSupport().problem;
}

int cudaDeviceCount() {
    return cudaSupport().devices;
}

std::int64_t availableMemory(Device device) {
    if (device.isCuda && !problemOfGpu(device.index).empty()) return 0;
    return device.isCuda ? libtorch::cudaMemory(device.index).free : availableHostMemory();
}

std::string libTorchVersion() {
    return libtorch::version();
}

}  // namespace genscope
