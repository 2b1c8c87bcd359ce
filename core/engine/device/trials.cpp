#include "core/engine/device/trials.h"

#include <cmath>

#include "core/engine/device/cpu_ops.h"
#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"
#include "core/engine/device/torch/ops.h"
#include "kernels/cpu/kernels.h"

namespace genscope::trials {
namespace {

Tensor twinOf(const Tensor& x) {
    return Tensor::allocate(x.device(), x.dtype(), x.shape());
}

Tensor asFloats(const Tensor& x) {
    Tensor floats = Tensor::allocate(x.device(), DType::Float32, x.shape());
    libtorch::copy(x, floats);
    return floats;
}

double linearError(const Kernels& kernels, RandomOperands& draw, DType dtype, DType stored, int64_t mostVectors) {
    const int64_t count = draw.between(1, draw.toss() ? mostVectors : std::min<int64_t>(mostVectors, 3));
    const int64_t inputs = draw.toss() ? draw.between(1, 700) : 8 * draw.between(1, 80);
    const int64_t outputs = draw.between(1, 250);
    const Tensor x = draw.cut(dtype, {1, count, inputs});
    const Matrix matrix{
        draw.toss() ? draw.cut(stored, {outputs, inputs}) : draw.cut(stored, {inputs, outputs}).transposed(0, 1),
        sizeOf(stored) == 1 ? 0.3F : 1, draw.toss() ? draw.dense(DType::Float32, {outputs}) : Tensor()};
    const Tensor got = draw.cut(dtype, {1, count, outputs});
    // In float32, as LibTorch would round the weights to a 16-bit type, and the kernels do not.
    const Tensor due = asFloats(got);
    libtorch::linear(asFloats(x), matrix, due);
    return kernels.linear(x, matrix, got) ? errorOf(got, due) : HUGE_VAL;
}

double convolutionError(const Kernels& kernels, RandomOperands& draw, DType dtype) {
    const Dims shape{draw.between(1, 3), draw.between(1, draw.toss() ? 2 : 20), draw.between(1, 600)};
    const int64_t taps = draw.between(1, 5);
    const Convolution convolution{draw.dense(DType::Float32, {shape[2], taps}),
                                  draw.toss() ? draw.dense(DType::Float32, {shape[2]}) : Tensor()};
    const Tensor x = draw.cut(dtype, shape);
    const Tensor before = draw.dense(dtype, {shape[0], taps - 1, shape[2]});
    const Tensor got = draw.cut(dtype, shape), due = twinOf(got);
    const Tensor gotWindow = draw.dense(dtype, before.shape()), dueWindow = twinOf(before);
    libtorch::convolve(x, convolution, before, dueWindow, due);
    if (!kernels.convolve(x, convolution, before, gotWindow, got)) return HUGE_VAL;
    return std::max(errorOf(got, due), errorOf(gotWindow, dueWindow));
}

double scanError(const Kernels& kernels, RandomOperands& draw, DType dtype, bool ratePerState) {
    const int64_t rows = draw.between(1, 2);
    const int64_t fed = draw.toss() ? 1 : draw.between(2, 40);
    const int64_t groups = draw.between(1, 3);
    const int64_t heads = groups * draw.between(1, 3);
    const int64_t headDim = draw.between(1, 9);
    const int64_t size = draw.between(1, draw.toss() ? 20 : 200);
    const auto split = [&](int64_t count, int64_t width) {
        return draw.cut(dtype, {rows, fed, count * width}).splitLast(width);
    };
    const ScanInputs inputs{split(heads, headDim), draw.cut(dtype, {rows, fed, heads}), split(groups, size),
                            split(groups, size)};
    const bool clamps = draw.toss();
    const Ssm ssm{draw.dense(DType::Float32, {heads, ratePerState ? size : 1}, -2, 0),
                  draw.dense(DType::Float32, {heads}), draw.toss() ? draw.dense(DType::Float32, {heads}) : Tensor(),
                  clamps ? 0.5 : 0, clamps ? 0.9 : HUGE_VAL};
    const Tensor before = draw.dense(DType::Float32, {rows, heads, headDim, size});
    const Tensor got = split(heads, headDim), due = twinOf(got);
    const Tensor gotState = draw.dense(DType::Float32, before.shape()), dueState = twinOf(before);
    libtorch::scan(inputs, ssm, before, dueState, due);
    if (!kernels.scan(inputs, ssm, before, gotState, got)) return HUGE_VAL;
    return std::max(errorOf(got, due), errorOf(gotState, dueState));
}

}  // namespace

Tensor RandomOperands::dense(DType dtype, const Dims& shape, float least, float most) {
    std::vector<float> values(shape.product());
    for (float& value : values) value = std::uniform_real_distribution(least, most)(engine_);
    Tensor tensor = Tensor::allocate(device_, dtype, shape);
    if (!values.empty()) ops::write(values, tensor);
    return tensor;
}

Tensor RandomOperands::cut(DType dtype, const Dims& shape) {
    const int64_t width = shape[shape.size() - 1];
    const int64_t margin = toss() ? 0 : between(1, 8);
    return dense(dtype, shape.withLast(width + 2 * margin)).narrow(-1, {margin, margin + width});
}

double errorOf(const Tensor& got, const Tensor& due) {
    if (due.count() == 0) return 0;
    const std::vector<float> a = ops::readFloats(got);
    const std::vector<float> b = ops::readFloats(due);
    double error = 0;
    double size = 1;
    for (size_t index = 0; index < b.size(); ++index) {
        if (std::isfinite(a[index]) && std::isfinite(b[index])) {
            error = std::max<double>(error, std::abs(a[index] - b[index]));
            size = std::max<double>(size, std::abs(b[index]));
        } else if (a[index] != b[index] && !(std::isnan(a[index]) && std::isnan(b[index]))) {
            return HUGE_VAL;
        }
    }
    return error / size;
}

double toleranceOf(DType dtype) {
    return dtype == DType::BFloat16 ? 0x1p-6 : dtype == DType::Float16 ? 0x1p-9 : 1e-5;
}

std::vector<Outcome> compare(const Kernels& kernels, Device device, DType dtype, std::uint32_t seed,
                             int64_t mostVectors) {
    RandomOperands draw(device, seed);
    std::vector<Outcome> outcomes;
    for (const DType stored : {DType::Float32, DType::BFloat16, DType::Float16, DType::Float8E4M3, DType::Float8E5M2}) {
        outcomes.push_back(
            {"linear, " + nameOf(stored) + " weights", dtype, linearError(kernels, draw, dtype, stored, mostVectors)});
    }
    outcomes.push_back({"convolution", dtype, convolutionError(kernels, draw, dtype)});
    outcomes.push_back({"Mamba scan", dtype, scanError(kernels, draw, dtype, true)});
    outcomes.push_back({"Mamba-2 scan", dtype, scanError(kernels, draw, dtype, false)});
    return outcomes;
}

std::vector<Outcome> compareOn(Device device) {
    constexpr std::uint32_t kSeeds = 4;
    const bool hasKernels = device.isCuda ? cuda::kernelsWereBuilt() : !kernels::cpu::instructionSets().empty();
    if (!hasKernels || !cpu::kernelsAreWanted()) return {};
    const auto trial = [&](DType dtype, std::uint32_t seed) {
        return device.isCuda ? compareCudaKernels(device, dtype, seed)
                             : compare({cpu::linear, cpu::convolve, cpu::scan}, device, dtype, seed, 40);
    };
    std::vector<Outcome> outcomes;
    for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
        std::vector<Outcome> worst = trial(dtype, 0);
        for (std::uint32_t seed = 1; seed < kSeeds; ++seed) {
            const std::vector<Outcome> next = trial(dtype, seed);
            for (size_t at = 0; at < worst.size(); ++at) worst[at].error = std::max(worst[at].error, next[at].error);
        }
        outcomes.insert(outcomes.end(), worst.begin(), worst.end());
    }
    return outcomes;
}

}  // namespace genscope::trials
