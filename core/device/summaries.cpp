#include "core/device/summaries.h"

#include <map>
#include <mutex>

#include "core/base/log.h"
#include "core/device/ops.h"

namespace genscope {
namespace {

/// Contiguous float32 on `device`: the tensor itself if it already is.
const float* floatsOn(Device device, const Tensor& x, Workspace& workspace) {
    if (!x.defined()) return nullptr;
    if (x.device().isCuda == device.isCuda && x.dtype() == DType::Float32 && x.isContiguous()) return x.data<float>();
    const Tensor converted = workspace.take(device, DType::Float32, x.shape());
    ops::transfer(x, converted);
    return converted.data<float>();
}

std::vector<Summary> summarizeOn(Device device, const Tensor& x, int64_t width, Workspace& workspace,
                                 int64_t vectorsPerDigest, const Tensor& previous) {
    const Workspace::Scope scope(workspace);
    const kernels::SummaryJob job{floatsOn(device, x, workspace), floatsOn(device, previous, workspace),
                                  x.count() / width, width, vectorsPerDigest};
    std::vector<Summary> summaries(job.vectors);
#ifdef GENSCOPE_CUDA_KERNELS
    if (device.isCuda) {
        const Dims bytes{job.vectors * static_cast<int64_t>(sizeof(Summary))};
        const Tensor results = workspace.take(device, DType::UInt8, bytes);
        kernels::cuda::summarize(device.index, job, results.data<Summary>());
        ops::transfer(results, Tensor::borrow({}, DType::UInt8, bytes, summaries.data()));
        return summaries;
    }
#endif
    kernels::cpu::summarize(job, summaries.data());
    return summaries;
}

[[maybe_unused]] bool kernelAgreesWithHost(Device device) {
    constexpr int64_t kWidth = 2 * kernels::cuda::kLanes + 37;
    // Small integers, so that the order of the sums cannot matter.
    std::vector<float> values(4 * kWidth);
    for (int64_t index = 0; index < std::ssize(values); ++index) {
        values[index] = static_cast<float>(kernels::hashIndex(index) % 64) - 32;
    }
    Workspace workspace;
    const Tensor all = Tensor::allocate(device, DType::Float32, {4, kWidth});
    ops::write(values, all);
    for (const Tensor& previous : {Tensor(), all.narrow(0, {2, 4})}) {
        const auto onGpu = summarizeOn(device, all.narrow(0, {0, 2}), kWidth, workspace, 2, previous);
        const auto onHost = summarizeOn({}, all.narrow(0, {0, 2}), kWidth, workspace, 2, previous);
        const auto same = [](const Summary& a, const Summary& b) {
            return a.squares == b.squares && a.changeSquares == b.changeSquares && a.digest == b.digest &&
                   a.previousDigest == b.previousDigest && std::ranges::equal(a.projection, b.projection);
        };
        if (!std::ranges::equal(onGpu, onHost, same)) return false;
    }
    return true;
}

bool tryCudaSummaries([[maybe_unused]] Device device) {
#ifdef GENSCOPE_CUDA_KERNELS
    std::string problem = "it disagrees with the host";
    try {
        if (kernelAgreesWithHost(device)) return true;
    } catch (const std::runtime_error& error) {
        problem = error.what();
    }
    log::warn("summaries will be taken on the host, as the kernel failed on " + device.name() + ": " + problem);
#endif
    return false;
}

}  // namespace

bool cudaSummariesWork(Device device) {
    static std::mutex mutex;
    static std::map<Device, bool> verdicts;
    const std::lock_guard lock(mutex);
    if (!verdicts.contains(device)) verdicts[device] = tryCudaSummaries(device);
    return verdicts[device];
}

std::vector<Summary> summarize(const Tensor& x, int64_t width, Workspace& workspace, int64_t vectorsPerDigest,
                               const Tensor& previous) {
    const bool onGpu = x.device().isCuda && cudaSummariesWork(x.device());
    return summarizeOn(onGpu ? x.device() : Device{}, x, width, workspace, vectorsPerDigest, previous);
}

std::uint64_t digestOf(const Tensor& x, Workspace& workspace) {
    std::uint64_t digest = 0;
    if (x.count() == 0) return digest;
    if (isFloat(x.dtype())) {
        for (const Summary& part : summarize(x, x.size(-1), workspace, x.count())) digest += part.digest;
        return digest;
    }
    int64_t index = 0;
    for (const int64_t value : ops::readIntegers(x))
        digest += kernels::digestTerm(static_cast<std::uint32_t>(value), index++);
    return digest;
}

}  // namespace genscope
