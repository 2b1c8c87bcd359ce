#include "core/engine/device/cuda_support.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>

#include <dlfcn.h>
#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/strings.h"
#include "core/engine/device/torch/runtime.h"
#include "core/target/python.h"

namespace genscope {
namespace {

constexpr const char* kCudaHalf = "libtorch_cuda.so";

/// The folder of that Python's torch; empty if it has none.
Path torchOf(const Path& python) try {
    const Message answer = startPython(*thisMachine(), python, "probe")->ask({{{"do", "locate"}, {"module", "torch"}}});
    return Path(answer.bytesAt(answer.fields.at("file"))).parent_path();
} catch (const std::exception&) {
    return {};
}

std::string versionOfTorch(const Path& folder) {
    constexpr std::string_view kStart = "__version__ = '";
    std::ifstream file(folder / "version.py");
    for (std::string line; std::getline(file, line);) {
        if (line.starts_with(kStart)) return line.substr(kStart.size(), line.size() - kStart.size() - 1);
    }
    return "";
}

/// An installed genscope has only LibTorch's CPU half. The other must be of the very same build.
Path findCudaHalf() {
    if (isPresent(libtorch::loadedFolder() / kCudaHalf)) return libtorch::loadedFolder() / kCudaHalf;
    std::string others;
    const auto fits = [&](const Path& torch) {
        const std::string version = torch.empty() ? "" : versionOfTorch(torch);
        if (version == libtorch::fullVersion()) return isPresent(torch / "lib" / kCudaHalf);
        if (!version.empty()) others += fmt::format(". {} is {}", torch.string(), version);
        return false;
    };
    for (const Path& python : likelyPythons(*thisMachine())) {
        if (const Path torch = torchOf(python); fits(torch)) return torch / "lib" / kCudaHalf;
    }
    if (const Path built = libtorch::builtFolder(); fits(built.parent_path())) return built / kCudaHalf;
    throw std::runtime_error(
        fmt::format("its CUDA libraries come from torch {}, and no Python was found that has it. Install it, and name "
                    "its Python in GENSCOPE_PYTHON{}",
                    libtorch::fullVersion(), others));
}

/// A driver runs any CUDA of its own major version.
void requireDriver(int supported, const std::string& named) {
    static const std::map<int, const char*> firstDrivers{{12, "driver 525 or later"}, {13, "driver 580 or later"}};
    const int needed = std::stoi(libtorch::cudaVersion());
    if (supported / 1000 >= needed) return;
    throw std::runtime_error(fmt::format(
        "the NVIDIA driver is too old: it supports CUDA {}, and torch {} needs CUDA {}. Install {}", named,
        libtorch::fullVersion(), needed, firstDrivers.contains(needed) ? firstDrivers.at(needed) : "a newer driver"));
}

CudaSupport findSupport() {
    constexpr int kStubLibrary = 34;
    constexpr int kNoDevice = 100;
    // libtorch_cuda and its dependencies come to gigabytes, which a machine without a GPU need not map.
    void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
    const auto start = driver == nullptr ? nullptr : reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
    const int started = start == nullptr ? kStubLibrary : start(0);
    if (started == kStubLibrary) return {.problem = "no NVIDIA driver is installed"};
    if (started == kNoDevice) return {.problem = "the driver reports no GPU"};

    int version = 0;
    reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDriverGetVersion"))(&version);
    CudaSupport support{.hasGpu = true, .driver = fmt::format("{}.{}", version / 1000, version % 1000 / 10)};
    try {
        if (started != 0) throw std::runtime_error(fmt::format("the driver does not start (CUDA error {})", started));
        if (libtorch::cudaVersion().empty())
            throw std::runtime_error("genscope was built with a torch that has no CUDA");
        requireDriver(version, support.driver);
        support.library = findCudaHalf();
        support.devices = libtorch::loadCuda(support.library);
        if (support.devices == 0) support.problem = "torch finds no GPU";
    } catch (const std::runtime_error& error) {
        support.problem = error.what();
    }
    return support;
}

}  // namespace

const CudaSupport& cudaSupport() {
    static const CudaSupport support = findSupport();
    return support;
}

std::string problemOfGpu(int index) {
    if (index >= cudaSupport().devices) return "there is no such GPU";
    static std::mutex mutex;
    static std::map<int, std::string> problems;
    const std::scoped_lock lock(mutex);
    const auto [problem, isNew] = problems.try_emplace(index);
    try {
        if (isNew) libtorch::tryGpu(index);
    } catch (const std::runtime_error& error) {
        const std::string_view message = error.what();
        problem->second = message.substr(0, message.find('\n'));  // the rest is advice on debugging torch
    }
    return problem->second;
}

std::vector<Device> defaultDevices(int count) {
    const CudaSupport& support = cudaSupport();
    std::vector<Device> chosen;
    std::multimap<std::int64_t, Device, std::greater<>> crowded;  // by their free bytes
    for (int index = 0; index < support.devices && std::ssize(chosen) < count; ++index) {
        const Device gpu{true, index};
        if (const std::string problem = problemOfGpu(index); !problem.empty()) {
            log::warn(gpu.name() + " cannot be used: " + problem);
        } else if (const auto memory = libtorch::cudaMemory(index); 2 * memory.free < memory.total) {
            crowded.emplace(memory.free, gpu);
        } else {
            chosen.push_back(gpu);
        }
    }
    for (const auto& [free, gpu] : crowded) {
        if (std::ssize(chosen) < count) {
            chosen.push_back(gpu);
        } else {
            log::warn(fmt::format("{} is skipped, because only {} of it is free", gpu.name(), formatBytes(free)));
        }
    }
    std::ranges::sort(chosen);
    if (std::ssize(chosen) == count) return chosen;

    const std::string why = support.devices == 0 ? support.problem
                            : chosen.empty()     ? "no GPU can be used"
                                                 : fmt::format("{} shards need as many GPUs", count);
    if (support.hasGpu) log::warn("the model runs on the CPU, although this machine has a GPU: " + why);
    chosen.clear();
    for (int index = 0; index < count; ++index) chosen.push_back({false, index});
    return chosen;
}

}  // namespace genscope
