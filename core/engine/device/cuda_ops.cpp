#include "core/engine/device/cuda_ops.h"

#include <map>
#include <mutex>

#include "core/base/log.h"
#include "core/engine/device/cpu_ops.h"
#include "core/engine/device/ops.h"
#include "core/engine/device/torch/runtime.h"
#include "core/engine/device/trials.h"
#include "kernels/cuda/launch.h"

namespace genscope::cuda {
namespace {

#ifdef GENSCOPE_CUDA_KERNELS
constexpr bool kWereBuilt = true;

struct OnGpu {
    static kernels::cuda::Stream streamOf(Device device) { return {device.index, libtorch::currentStream(device)}; }

    template <typename Job>
    static void launch(Device device, const Job& job) {
        kernels::cuda::launch(streamOf(device), job);
    }

    static void summarize(Device device, const kernels::SummaryJob& job, kernels::Summary* summaries) {
        kernels::cuda::summarize(streamOf(device), job, summaries);
    }
};
#else
constexpr bool kWereBuilt = false;

struct OnGpu {
    static void launch(const auto&...) { throw std::logic_error("the CUDA kernels were not built"); }
    static void summarize(const auto&...) { launch(); }
};
#endif

bool summariesAgree(Device device) {
    using kernels::Summary;
    constexpr int64_t kWidth = 2 * kernels::cuda::kLanes + 37;
    // Small integers, so that the order of the sums cannot matter.
    std::vector<float> values(4 * kWidth);
    for (int64_t index = 0; index < std::ssize(values); ++index) {
        values[index] = static_cast<float>(kernels::hashIndex(index) % 64) - 32;
    }
    const Tensor there = Tensor::allocate(device, DType::Float32, {4, kWidth});
    const Tensor results = Tensor::allocate(device, DType::UInt8, {2 * sizeof(Summary)});
    ops::write(values, there);
    const auto same = [](const Summary& a, const Summary& b) {
        return a.squares == b.squares && a.changeSquares == b.changeSquares && a.digest == b.digest &&
               a.previousDigest == b.previousDigest && std::ranges::equal(a.projection, b.projection);
    };
    for (const bool hasPrevious : {false, true}) {
        const auto jobOn = [&](const float* data) {
            return kernels::SummaryJob{data, hasPrevious ? data + 2 * kWidth : nullptr, 2, kWidth, 2};
        };
        std::array<Summary, 2> onGpu{}, onHost{};
        // As in the other trials, both sides are read from the device. The stand-in in tests/gpu relies on that.
        kernels::cpu::summarize(jobOn(values.data()), onHost.data());
        const Tensor due = Tensor::borrow({}, DType::UInt8, results.shape(), onHost.data());
        const Tensor dueThere = Tensor::allocate(device, DType::UInt8, results.shape());
        ops::transfer(due, dueThere);
        ops::transfer(dueThere, due);
        OnGpu::summarize(device, jobOn(there.data<float>()), results.data<Summary>());
        ops::transfer(results, Tensor::borrow({}, DType::UInt8, results.shape(), onGpu.data()));
        if (!std::ranges::equal(onGpu, onHost, same)) return false;
    }
    return true;
}

/// Empty if there is none.
std::string problemOn(Device device) try {
    if (!kWereBuilt) return "genscope was built without nvcc. Install the CUDA Toolkit, and build it again";
    if (!cpu::kernelsAreWanted()) return "GENSCOPE_KERNELS is off";
    if (!summariesAgree(device)) return "genscope's summaries differ from the host's";
    for (const trials::Outcome& outcome : trials::compareOn(device)) {
        if (!outcome.agrees()) return "genscope's " + outcome.kernel + " in " + nameOf(outcome.dtype) + " differs";
    }
    return "";
} catch (const std::runtime_error& error) {
    return std::string("genscope's kernels failed: ") + error.what();
}

}  // namespace

bool kernelsWereBuilt() {
    return kWereBuilt;
}

bool kernelsWork(Device device) {
    if (!device.isCuda) return false;
    static std::mutex mutex;
    static std::map<Device, bool> verdicts;
    const std::lock_guard lock(mutex);
    const auto [verdict, isNew] = verdicts.try_emplace(device, false);
    if (isNew) {
        const std::string problem = problemOn(device);
        verdict->second = problem.empty();
        if (!problem.empty()) log::warn(device.name() + " takes the slow path, with LibTorch alone: " + problem);
    }
    return verdict->second;
}

bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    return Ops<OnGpu>::linear(x, matrix, out);
}

bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    return Ops<OnGpu>::convolve(x, convolution, windowBefore, windowAfter, out);
}

bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    return Ops<OnGpu>::scan(inputs, ssm, stateBefore, stateAfter, out);
}

void summarize(Device device, const kernels::SummaryJob& job, kernels::Summary* summaries) {
    OnGpu::summarize(device, job, summaries);
}

}  // namespace genscope::cuda
