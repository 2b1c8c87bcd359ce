#include <fmt/format.h>

#include "app/cli/output.h"
#include "app/engine/commands.h"
#include "app/engine/device_self_test.h"
#include "core/base/strings.h"
#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/cuda_support.h"
#include "core/engine/device/trials.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

namespace genscope::cli {
namespace {

Json examine(Device device) {
    Json report{{"name", device.name()},
                {"free_bytes", availableMemory(device)},
                {"kernels", Json::array()},
                {"rehearsals", Json::array()}};
    bool agrees = true;
    const auto attempt = [&](const auto& work) {
        try {
            work();
        } catch (const std::runtime_error& error) {
            report["problem"] = error.what();
            agrees = false;
        }
    };
    if (const std::string problem = device.isCuda ? problemOfGpu(device.index) : ""; !problem.empty()) {
        report.update({{"problem", "it cannot be used: " + problem}, {"agrees", false}});
        return report;
    }
    attempt([&] {
        for (const trials::Outcome& outcome : trials::compareOn(device)) {
            report["kernels"].push_back({{"kernel", outcome.kernel},
                                         {"dtype", nameOf(outcome.dtype)},
                                         {"error", outcome.error},
                                         {"tolerance", trials::toleranceOf(outcome.dtype)},
                                         {"agrees", outcome.agrees()}});
            agrees = agrees && outcome.agrees();
        }
        if (device.isCuda && !report["kernels"].empty()) agrees = cuda::kernelsWork(device) && agrees;
    });
    attempt([&] {
        for (const DeviceSelfTest& each : runSelfTestsOn(device)) {
            report["rehearsals"].push_back({{"subject", each.subject},
                                            {"dtype", each.dtype},
                                            {"error", each.error},
                                            {"tolerance", each.tolerance},
                                            {"agrees", each.agrees()}});
            agrees = agrees && each.agrees();
        }
    });
    report["agrees"] = agrees;
    return report;
}

void printDevice(const Json& device) {
    const char* verdict = !device["agrees"].get<bool>() ? "some tests FAIL on this device"
                          : device["kernels"].empty()   ? "LibTorch does all the work"
                                                        : "the kernels agree with LibTorch";
    printLine("");
    printLine(fmt::format("{}, {} free: {}", device["name"].get<std::string>(),
                          formatBytes(device["free_bytes"].get<int64_t>()), verdict));
    if (device.contains("problem")) printLine(device["problem"].get<std::string>());
    std::vector<std::vector<std::string>> rows{{"trial", "arithmetic", "off by", "allowed", "agrees"}};
    for (const auto& [list, name] : {std::pair{"kernels", "kernel"}, {"rehearsals", "subject"}}) {
        for (const Json& trial : device[list]) {
            rows.push_back({trial[name], trial["dtype"], fmt::format("{:.1e}", trial["error"].get<double>()),
                            fmt::format("{:.1e}", trial["tolerance"].get<double>()), trial["agrees"] ? "yes" : "NO"});
        }
    }
    if (rows.size() > 1) printTable(rows);
}

}  // namespace

int doctor(bool json) {
    const std::vector<std::string>& sets = kernels::cpu::instructionSets();
    const std::string vectors = sets.empty() ? "none" : sets.front();
    Json devices = Json::array({examine({})});
    for (int index = 0; index < cudaDeviceCount(); ++index) devices.push_back(examine({true, index}));
    const CudaSupport& support = cudaSupport();
    if (json) {
        printJson({{"versions", {{"genscope", GENSCOPE_VERSION}, {"torch", libTorchVersion()}}},
                   {"instruction_set", vectors},
                   {"threads", kernels::cpu::threadCount()},
                   {"cuda_kernels_built", cuda::kernelsWereBuilt()},
                   {"gpu_problem", cudaDeviceCount() == 0 ? Json(cuda::whyNoGpu()) : Json()},
                   {"driver_cuda_version", support.hasGpu ? Json(support.driver) : Json()},
                   {"cuda_library", support.library.empty() ? Json() : Json(toUtf8Lossy(support.library.string()))},
                   {"devices", devices}});
    } else {
        printLine(fmt::format("genscope {}, LibTorch {}", GENSCOPE_VERSION, libTorchVersion()));
        printLine(
            fmt::format("CPU: {}, vector instructions: {}", countOf(kernels::cpu::threadCount(), "thread"), vectors));
        printLine(fmt::format(
            "GPUs: {}", cudaDeviceCount() == 0 ? "none; " + cuda::whyNoGpu() : std::to_string(cudaDeviceCount())));
        if (support.devices > 0)
            printLine(fmt::format("The driver supports CUDA {}. Loaded: {}", support.driver, support.library.string()));
        printLine(cuda::kernelsWereBuilt() ? "CUDA kernels: built" : "CUDA kernels: not built");
        for (const Json& device : devices) printDevice(device);
    }
    return std::ranges::all_of(devices, [](const Json& device) { return device["agrees"].get<bool>(); })
               ? kClean
               : kFoundProblem;
}

}  // namespace genscope::cli
