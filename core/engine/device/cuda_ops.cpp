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

/// Calls `use` with a value of the type of `x`.
template <typename Use>
bool withTypeOf(const Tensor& x, Use use) {
    if (x.dtype() == DType::BFloat16) return use(kernels::BFloat16());
    if (x.dtype() == DType::Float16) return use(kernels::Float16());
    return use(0.0F);
}

/// It also reads operands whose type the kernel looks up as it runs. One that is left out is null.
class Reader : public jobs::Reader {
public:
    grids::Numbers numbers(const Tensor& x) {
        const auto element = jobs::elementOf(x.dtype());
        require(element && sizeOf(x.dtype()) > 1);
        return {x.data(), element.value_or(kernels::Element::Float32)};
    }

    grids::NumberVectors numberVectors(const Tensor& x, int axes = 1) {
        if (!x.defined()) return {};
        const auto stride = jobs::vectorStride(x, axes);
        require(stride.has_value());
        return {numbers(x), stride.value_or(0)};
    }

    /// Of [rows, heads, places, head_dim]. The values must lie as the keys do.
    grids::HeadStrides headStrides(const KeysAndValues& both) {
        const Dims& strides = both.keys.strides();
        require(strides[3] == 1 && (!both.values.defined() || both.values.strides() == strides));
        return {strides[0], strides[1], strides[2]};
    }

    grids::MaskRuns runs(const Mask& mask) { return {dense<int64_t>(mask.runs, DType::Int64), mask.runs.size(2)}; }
};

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
    return withTypeOf(x, [&]<typename T>(T) { return run(x, jobs::linear<T>(x, matrix, out)); });
}

bool normalize(const Tensor& x, const Tensor& addend, const Tensor& sum, const Norm& norm, const Tensor& out) {
    const int64_t groups = norm.bias.defined() ? 1 : norm.groups;
    if (x.count() == 0 || x.size(-1) % groups != 0) return false;
    Reader read;
    return run(x, read.accept(grids::NormJob{read.numberVectors(x), read.numberVectors(addend), read.numberVectors(sum),
                                             read.numberVectors(out), x.count() / x.size(-1), x.size(-1), groups,
                                             read.dense(norm.weight), read.dense(norm.bias),
                                             static_cast<float>(norm.epsilon)}));
}

bool activate(const Tensor& x, const Tensor& gate, Activation activation) {
    if (x.count() == 0) return false;
    Reader read;
    return run(x, read.accept(grids::ActivationJob{read.numberVectors(x), read.numberVectors(gate),
                                                   x.count() / x.size(-1), x.size(-1), activation}));
}

bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& positions,
            const Rotation& rotation, const KeysAndValues& to) {
    Reader read;
    read.require(queries.size(3) % 2 == 0);
    return run(queries, read.accept(grids::RotationJob{
                            read.numberVectors(queries, 2), read.numberVectors(keys, 2), read.numberVectors(values, 2),
                            read.numbers(to.keys), read.numbers(to.values), read.headStrides(to), queries.size(0),
                            queries.size(1), queries.size(2), keys.size(2), queries.size(3) / 2,
                            rotation.frequencies.size(0), read.dense<int64_t>(positions, DType::Int64),
                            read.dense(rotation.frequencies), static_cast<float>(rotation.scale)}));
}

bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    const int64_t headDim = queries.size(3);
    if (queries.size(1) > grids::kMostVectors || headDim > int64_t{grids::kMostChannelsPerLane} * grids::kWarpSize ||
        queries.count() == 0 || keys.count() == 0) {
        return false;
    }
    const int64_t count = queries.size(0) * queries.size(1);
    const int64_t perPart = keysPerPart(keys.size(2), count * keys.size(1));
    const Dims shape{count, queries.size(2), kernels::ceilDiv(keys.size(2), perPart), headDim + 2};
    // LibTorch's allocator keeps it for the next layer, and lends it to no earlier work on the stream.
    const Tensor scratch = Tensor::allocate(queries.device(), DType::Float32, shape);
    const grids::AttentionParts parts{scratch.data<float>(), shape[0], shape[1], shape[2], headDim};
    return withTypeOf(queries, [&]<typename T>(T) {
        Reader read;
        const grids::AttentionSumJob sum{parts, read.numberVectors(out, 2)};
        const grids::AttentionJob<T> job{read.vectors<T>(queries, 2),
                                         keys.data<T>(),
                                         values.data<T>(),
                                         read.headStrides({keys, values}),
                                         queries.size(1),
                                         keys.size(2),
                                         perPart,
                                         heads.firstQueryHead,
                                         heads.queriesPerKv,
                                         read.runs(mask),
                                         static_cast<float>(scale),
                                         parts};
        return run(queries, read.accept(job)) && run(queries, read.accept(sum));
    });
}

bool zeroPadding(const Tensor& x, const Mask& mask) {
    Reader read;
    return run(x,
               read.accept(grids::PaddingJob{read.numberVectors(x), x.size(0), x.size(1), x.size(2), read.runs(mask)}));
}

bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    return withTypeOf(
        x, [&]<typename T>(T) { return run(x, jobs::convolution<T>(x, convolution, windowBefore, windowAfter, out)); });
}

bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    if (inputs.b.size(3) > int64_t{grids::kMostStatePerLane} * grids::kWarpSize) return false;
    return withTypeOf(inputs.x, [&]<typename T>(T) {
        return run(inputs.x, jobs::scan<T>(inputs, ssm, stateBefore, stateAfter, out));
    });
}

void summarize(std::span<const Summaries> tensors) {
    grids::SummariesJob job{};
    for (const Summaries& next : tensors) {
        Reader read;
        job.tensors[job.count++] = {read.numbers(next.values),
                                    read.numbers(next.previous),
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
