#include <cmath>

#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"
#include "core/engine/device/torch/ops.h"
#include "core/engine/device/trials.h"
#include "kernels/cuda/jobs.h"

/// Trials of the kernels that only a GPU has. What is due comes from LibTorch on the host, in float32.
namespace genscope::trials {
namespace {

Tensor onHost(const Tensor& x) {
    if (!x.defined()) return {};
    Tensor copy = Tensor::allocate({}, isFloat(x.dtype()) ? DType::Float32 : x.dtype(), x.shape());
    libtorch::copy(x, copy);
    return copy;
}

Tensor integers(RandomOperands& draw, Device device, const Dims& shape, int64_t least, int64_t most) {
    std::vector<int64_t> values(shape.product());
    for (int64_t& value : values) value = draw.between(least, most);
    Tensor tensor = Tensor::allocate(device, DType::Int64, shape);
    ops::write(values, tensor);
    return tensor;
}

/// Its runs may be empty, overlap or pass the keys' ends, and a query may see nothing.
Mask anyMask(RandomOperands& draw, Device device, int64_t rows, int64_t queries, int64_t keys) {
    return {integers(draw, device, {rows, queries, draw.between(1, 4), 2}, -keys / 4, keys + keys / 4), keys};
}

double normError(RandomOperands& draw, DType dtype, bool adds) {
    const bool isLayerNorm = draw.toss();
    const int64_t groups = isLayerNorm ? 1 : draw.between(1, 3);
    const Dims shape{draw.between(1, 2), draw.between(1, 3), groups * draw.between(8, draw.toss() ? 256 : 1500)};
    const Norm norm{draw.dense(DType::Float32, {shape[2]}),
                    isLayerNorm ? draw.dense(DType::Float32, {shape[2]}) : Tensor(), 1e-5, groups};
    const Tensor x = draw.cut(draw.toss() ? dtype : DType::Float32, shape);
    const Tensor addend = adds ? draw.cut(dtype, shape) : Tensor();
    const Tensor sum = !adds ? Tensor() : draw.toss() ? x : draw.cut(x.dtype(), shape);
    const Tensor got = !adds && x.dtype() == dtype && draw.toss() ? x : draw.cut(dtype, shape);
    const Tensor dueSum = onHost(x), due = onHost(got);
    if (adds) libtorch::add(dueSum, onHost(addend), 1);
    libtorch::normalize(dueSum, {onHost(norm.weight), onHost(norm.bias), norm.epsilon, groups}, due);
    if (!cuda::normalize(x, addend, sum, norm, got)) return HUGE_VAL;
    return std::max(errorOf(got, due), adds ? errorOf(sum, dueSum) : 0);
}

double activationError(RandomOperands& draw, DType dtype) {
    double worst = 0;
    for (const Activation activation : {Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Relu,
                                        Activation::ReluSquared, Activation::Tanh}) {
        const Dims shape{draw.between(1, 3), draw.between(1, 700)};
        const Tensor got = draw.cut(dtype, shape), due = onHost(got);
        const Tensor gate = draw.toss() ? draw.dense(dtype, shape, -6, 6) : Tensor();
        gate.defined() ? libtorch::gate(due, onHost(gate), activation) : libtorch::activate(due, activation);
        worst = std::max(worst, cuda::activate(got, gate, activation) ? errorOf(got, due) : HUGE_VAL);
    }
    return worst;
}

double paddingError(RandomOperands& draw, Device device, DType dtype) {
    const Tensor got = draw.cut(dtype, {draw.between(1, 3), draw.between(1, 9), draw.between(1, 600)});
    const Tensor due = onHost(got);
    const Mask mask = anyMask(draw, device, got.size(0), 1, got.size(1));
    libtorch::zeroPadding(due, {onHost(mask.runs), mask.keys});
    return cuda::zeroPadding(got, mask) ? errorOf(got, due) : HUGE_VAL;
}

double rotationError(RandomOperands& draw, Device device, DType dtype, bool stores) {
    const int64_t rows = draw.between(1, 2), fed = draw.between(1, 4), half = draw.between(1, 70);
    const int64_t axes = draw.toss() ? 1 : 3, kvHeads = draw.between(1, 3);
    const auto heads = [&](int64_t count) {
        return draw.cut(dtype, {rows, fed, count * 2 * half}).splitLast(2 * half);
    };
    const Tensor queries = heads(draw.between(1, 5)), keys = heads(kvHeads);
    const Tensor values = stores ? heads(kvHeads) : Tensor();
    // Sums of these products are exact, in whichever order they are taken.
    const Tensor frequencies = Tensor::allocate(device, DType::Float32, {axes, half});
    libtorch::copy(draw.dense(DType::Float8E4M3, {axes, half}, 0, 1), frequencies);
    const Tensor positions = integers(draw, device, {axes, rows, fed}, 0, 8000);
    const Rotation rotation{frequencies, draw.toss() ? 1 : 1.25};

    const Dims held{rows, kvHeads, fed + 5, 2 * half};
    const KeysAndValues cache{draw.dense(dtype, held), draw.dense(dtype, held)};
    const KeysAndValues dueCache{onHost(cache.keys), onHost(cache.values)};
    const Tensor dueQueries = onHost(queries), dueKeys = onHost(keys);
    libtorch::rotate(dueQueries, dueKeys, onHost(positions), {onHost(frequencies), rotation.scale});
    const Range slots{2, 2 + fed};
    const KeysAndValues to = stores ? cache.slots(slots) : KeysAndValues{keys.transposed(1, 2)};
    if (!cuda::rotate(queries, keys, values, positions, rotation, to)) return HUGE_VAL;
    if (!stores) return std::max(errorOf(queries, dueQueries), errorOf(keys, dueKeys));
    libtorch::copy(dueKeys.transposed(1, 2), dueCache.slots(slots).keys);
    libtorch::copy(onHost(values).transposed(1, 2), dueCache.slots(slots).values);
    return std::max(
        {errorOf(queries, dueQueries), errorOf(cache.keys, dueCache.keys), errorOf(cache.values, dueCache.values)});
}

/// With many queries, a part of the keys is longer than a warp.
double attentionError(RandomOperands& draw, Device device, DType dtype, bool isLong) {
    const int64_t rows = isLong ? 8 : draw.between(1, 2);
    const int64_t fed = isLong ? kernels::cuda::kMostVectors : draw.between(1, 3);
    const int64_t headDim = isLong ? 8 : draw.toss() ? draw.between(1, 256) : 32 << draw.between(0, 3);
    const int64_t keyCount = isLong ? draw.between(600, 1200) : draw.between(1, 200);
    const HeadMap map{isLong ? 0 : draw.between(0, 3), isLong ? 2 : draw.between(1, 6)};
    const int64_t heads = isLong ? 4 : draw.between(1, 9);
    const Dims held{rows, kernels::ceilDiv(map.firstQueryHead + heads, map.queriesPerKv), keyCount + 3, headDim};
    const KeysAndValues seen =
        KeysAndValues{draw.dense(dtype, held, -4, 4), draw.dense(dtype, held)}.slots({0, keyCount});
    const Tensor queries = draw.cut(dtype, {rows, fed, heads * headDim}).splitLast(headDim);
    const Tensor got = draw.cut(dtype, {rows, fed, heads * headDim}).splitLast(headDim), due = onHost(got);
    const Mask mask = anyMask(draw, device, rows, fed, keyCount);
    const double scale = 1 / std::sqrt(headDim);
    libtorch::attend(onHost(queries), onHost(seen.keys), onHost(seen.values), {onHost(mask.runs), keyCount}, map, scale,
                     due);
    return cuda::attend(queries, seen.keys, seen.values, mask, map, scale, got) ? errorOf(got, due) : HUGE_VAL;
}

/// The CPU's summaries are the measure here: a trace's digests must not depend on the device.
double summariesError(RandomOperands& draw, Device device, DType dtype) {
    using kernels::Summary;
    constexpr int64_t kVectors = 4;
    const int64_t count = draw.toss() ? 2 : kernels::cuda::SummariesJob::kMostTensors + 2;
    const Tensor results = Tensor::allocate(device, DType::UInt8, {count * kVectors * int64_t{sizeof(Summary)}});
    std::vector<cuda::Summaries> tensors;
    std::vector<Summary> got(count * kVectors), due(got.size());
    for (int64_t index = 0; index < count; ++index) {
        const Dims shape{kVectors, draw.between(1, 700)};
        const auto& next = tensors.emplace_back(
            cuda::Summaries{draw.dense(dtype, shape), index % 2 == 0 ? Tensor() : draw.dense(dtype, shape), shape[1], 2,
                            results.data<Summary>() + index * kVectors});
        const Tensor values = onHost(next.values), previous = onHost(next.previous);
        const kernels::SummaryJob job{values.data<float>(), previous.data<float>(), kVectors, next.width,
                                      next.perDigest};
        for (int64_t vector = 0; vector < kVectors; ++vector)
            due[index * kVectors + vector] = kernels::summarizeLane(job, vector, 0, 1);
    }
    cuda::summarize(tensors);
    libtorch::copy(results, Tensor::borrow({}, DType::UInt8, results.shape(), got.data()));
    const auto near = [](double a, double b) { return std::abs(a - b) < 1e-9; };
    const auto same = [&](const Summary& a, const Summary& b) {
        return near(a.squares, b.squares) && near(a.changeSquares, b.changeSquares) && a.digest == b.digest &&
               a.previousDigest == b.previousDigest && std::ranges::equal(a.projection, b.projection, near);
    };
    return std::ranges::equal(got, due, same) ? 0 : HUGE_VAL;
}

}  // namespace

std::vector<Outcome> compareCudaKernels(Device device, DType dtype, std::uint32_t seed) {
    std::vector<Outcome> outcomes =
        compare({cuda::linear, cuda::convolve, cuda::scan}, device, dtype, seed, kernels::cuda::kMostVectors);
    RandomOperands draw(device, seed);
    const auto add = [&](const char* kernel, double error) { outcomes.push_back({kernel, dtype, error}); };
    add("norm", normError(draw, dtype, false));
    add("norm with residual", normError(draw, dtype, true));
    add("activation", activationError(draw, dtype));
    add("padding", paddingError(draw, device, dtype));
    add("rotation", rotationError(draw, device, dtype, false));
    add("rotation into the cache", rotationError(draw, device, dtype, true));
    add("attention", attentionError(draw, device, dtype, false));
    add("attention over a long context", attentionError(draw, device, dtype, true));
    add("summaries", summariesError(draw, device, dtype));
    return outcomes;
}

}  // namespace genscope::trials
