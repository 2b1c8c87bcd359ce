#include "core/engine/device/cuda_ops.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "core/base/log.h"
#include "core/engine/device/cpu_ops.h"
#include "core/engine/device/jobs.h"
#include "core/engine/device/torch/runtime.h"
#include "core/engine/device/trials.h"
#include "kernels/cuda/launch.h"

namespace genscope::cuda {
namespace {

namespace grids = kernels::cuda;

#ifdef GENSCOPE_CUDA_KERNELS
constexpr bool kWereBuilt = true;
#else
constexpr bool kWereBuilt = false;
#endif

void launch(Device device, const grids::Job& job) {
    if (!device.isCuda) return grids::runOnHost(job);
#ifdef GENSCOPE_CUDA_KERNELS
    grids::launch({device.index, libtorch::currentStream(device)}, job);
#else
    throw std::logic_error("the CUDA kernels were not built");
#endif
}

template <typename Job>
bool run(const Tensor& x, const std::optional<Job>& job) {
    if (job) launch(x.device(), *job);
    return job.has_value();
}

/// Enough parts for about this many warps, which keep the largest GPUs busy.
int64_t keysPerPart(int64_t keys, int64_t warpsPerPart) {
    constexpr int64_t kWarps = 2048;
    return kernels::ceilDiv(keys, grids::kWarpSize * kernels::ceilDiv(kWarps, warpsPerPart)) * grids::kWarpSize;
}

/// Empty if there is none.
std::string problemOn(Device device) try {
    if (!kWereBuilt) return "genscope was built without nvcc. Install the CUDA Toolkit, and build it again";
    if (!cpu::kernelsAreWanted()) return "GENSCOPE_KERNELS is off";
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

bool serves(Device device) {
    static const bool onHost = [] {
        const char* wanted = std::getenv("GENSCOPE_KERNELS");
        return wanted != nullptr && std::string_view(wanted) == "cuda";
    }();
    return device.isCuda ? kernelsWork(device) : onHost;
}

bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    if (x.count() > grids::kMostVectors * x.size(-1)) return false;
    return jobs::withTypeOf(x, [&]<typename T>(T) { return run(x, jobs::linear<T>(x, matrix, out)); });
}

bool normalize(const Tensor& x, const Tensor& addend, const Tensor& sum, const Norm& norm, const Tensor& out) {
    jobs::Reader read;
    return run(x, read.accept(grids::AddAndNormJob{jobs::norm(read, x, norm, out), read.anyVectors(addend),
                                                   read.anyVectors(sum)}));
}

bool activate(const Tensor& x, const Tensor& gate, Activation activation) {
    jobs::Reader read;
    return run(x, read.accept(grids::ActivationJob{jobs::pair(read, x, gate), activation}));
}

bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& positions,
            const Rotation& rotation, const KeysAndValues& to) {
    jobs::Reader read;
    const grids::RotateAndStoreJob job{jobs::rotation(read, queries, keys, positions, rotation),
                                       read.anyVectors(values, 2), read.kvView(to.keys), read.kvView(to.values),
                                       queries.size(1)};
    return run(queries, read.accept(job));
}

bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    jobs::Reader read;
    read.require(queries.size(1) <= grids::kMostVectors && keys.count() > 0 &&
                 queries.size(3) <= int64_t{grids::kMostChannelsPerLane} * grids::kWarpSize);
    const auto job = read.accept(jobs::attention(read, queries, {keys, values}, mask, heads, scale, out));
    if (!job) return false;
    const int64_t count = job->rows * job->fed;
    const int64_t perPart = keysPerPart(job->keyCount, count * keys.size(1));
    const Dims shape{count, job->heads, kernels::ceilDiv(job->keyCount, perPart), job->headDim + 2};
    // It is freed before the kernels have run, but LibTorch's allocator lends it only to later work on the stream.
    const Tensor scratch = Tensor::allocate(queries.device(), DType::Float32, shape);
    const grids::AttentionParts parts{scratch.data<float>(), count, job->heads, shape[2], job->headDim};
    return jobs::withTypeOf(queries, [&]<typename T>(T) {
        launch(queries.device(), grids::AttentionPartsJob<T>{*job, perPart, parts});
        launch(queries.device(), grids::AttentionSumJob{parts, job->out});
        return true;
    });
}

bool zeroPadding(const Tensor& x, const Mask& mask) {
    jobs::Reader read;
    const grids::MaskRuns runs{read.dense<int64_t>(mask.runs, DType::Int64), mask.runs.size(2)};
    return run(x, read.accept(grids::PaddingJob{read.anyVectors(x), x.size(0), x.size(1), x.size(2), runs}));
}

bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    return jobs::withTypeOf(
        x, [&]<typename T>(T) { return run(x, jobs::convolution<T>(x, convolution, windowBefore, windowAfter, out)); });
}

bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    if (inputs.b.size(3) > int64_t{grids::kMostStatePerLane} * grids::kWarpSize) return false;
    return jobs::withTypeOf(inputs.x, [&]<typename T>(T) {
        return run(inputs.x, jobs::scan<T>(inputs, ssm, stateBefore, stateAfter, out));
    });
}

void summarize(std::span<const Summaries> tensors) {
    grids::SummariesJob job{};
    for (const Summaries& next : tensors) {
        jobs::Reader read;
        job.tensors[job.count++] = {read.anyPointer(next.values),
                                    read.anyPointer(next.previous),
                                    next.values.count() / next.width,
                                    next.width,
                                    next.perDigest,
                                    next.results};
        if (job.count < grids::SummariesJob::kMostTensors && &next != &tensors.back()) continue;
        launch(next.values.device(), job);
        job.count = 0;
    }
}

}  // namespace genscope::cuda
