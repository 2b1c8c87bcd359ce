#pragma once

#include <string>
#include <vector>

#include "core/engine/device/device.h"

namespace genscope::cli {

/// Something larger than a kernel, run on a device and held to a plain float32 computation on the CPU.
struct DeviceSelfTest {
    std::string subject;
    std::string dtype;
    double error, tolerance;

    bool agrees() const { return error <= tolerance; }
};

/// Attention, and whole steps of the built-in model, in each type that the device would compute in.
std::vector<DeviceSelfTest> runSelfTestsOn(Device device);

}  // namespace genscope::cli
