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

Tensor integers(Dice& dice, Device device, const Dims& shape, int64_t least, int64_t most) {
    std::vector<int64_t> values(shape.product());
    for (int64_t& value : values) value = dice.between(least, most);
    Tensor tensor = Tensor::allocate(device, DType::Int64, shape);
    ops::write(values, tensor);
    return tensor;
}

/// Its runs may be empty, overlap or pass the keys' ends, and a query may see nothing.
Mask anyMask(Dice& dice, Device device, int64_t rows, int64_t queries, int64_t keys) {
    return {integers(dice, device, {rows, queries, dice.between(1, 4), 2}, -keys / 4, keys + keys / 4), keys};
}

double normError(Dice& dice, DType dtype, bool adds) {
    const bool isLayerNorm = dice.toss();
    const int64_t groups = isLayerNorm ? 1 : dice.between(1, 3);
    const Dims shape{dice.between(1, 2), dice.between(1, 3), groups * dice.between(8, dice.toss() ? 256 : 1500)};
    const Norm norm{dice.dense(DType::Float32, {shape[2]}),
                    isLayerNorm ? dice.dense(DType::Float32, {shape[2]}) : Tensor(), 1e-5, groups};
    const Tensor x = dice.cut(dice.toss() ? dtype : DType::Float32, shape);
    const Tensor addend = adds ? dice.cut(dtype, shape) : Tensor();
    const Tensor sum = !adds ? Tensor() : dice.toss() ? x : dice.cut(x.dtype(), shape);
    const Tensor got = !adds && x.dtype() == dtype && dice.toss() ? x : dice.cut(dtype, shape);
    const Tensor dueSum = onHost(x), due = onHost(got);
    if (adds) libtorch::add(dueSum, onHost(addend), 1);
    libtorch::normalize(dueSum, {onHost(norm.weight), onHost(norm.bias), norm.epsilon, groups}, due);
    if (!cuda::normalize(x, addend, sum, norm, got)) return HUGE_VAL;
    return std::max(errorOf(got, due), adds ? errorOf(sum, dueSum) : 0);
}

double activationError(Dice& dice, DType dtype) {
    double worst = 0;
    for (const Activation activation : {Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Relu,
                                        Activation::ReluSquared, Activation::Tanh}) {
        const Dims shape{dice.between(1, 3), dice.between(1, 700)};
        const Tensor got = dice.cut(dtype, shape), due = onHost(got);
        const Tensor gate = dice.toss() ? dice.dense(dtype, shape, -6, 6) : Tensor();
        gate.defined() ? libtorch::gate(due, onHost(gate), activation) : libtorch::activate(due, activation);
        worst = std::max(worst, cuda::activate(got, gate, activation) ? errorOf(got, due) : HUGE_VAL);
    }
    return worst;
}

double paddingError(Dice& dice, Device device, DType dtype) {
    const Tensor got = dice.cut(dtype, {dice.between(1, 3), dice.between(1, 9), dice.between(1, 600)});
    const Tensor due = onHost(got);
    const Mask mask = anyMask(dice, device, got.size(0), 1, got.size(1));
    libtorch::zeroPadding(due, {onHost(mask.runs), mask.keys});
    return cuda::zeroPadding(got, mask) ? errorOf(got, due) : HUGE_VAL;
}

double rotationError(Dice& dice, Device device, DType dtype, bool stores) {
    const int64_t rows = dice.between(1, 2), fed = dice.between(1, 4), half = dice.between(1, 70);
    const int64_t axes = dice.toss() ? 1 : 3, kvHeads = dice.between(1, 3);
    const auto heads = [&](int64_t count) {
        return dice.cut(dtype, {rows, fed, count * 2 * half}).splitLast(2 * half);
    };
    const Tensor queries = heads(dice.between(1, 5)), keys = heads(kvHeads);
    const Tensor values = stores ? heads(kvHeads) : Tensor();
    // Sums of these products are exact, in whichever order they are taken.
    const Tensor frequencies = Tensor::allocate(device, DType::Float32, {axes, half});
    libtorch::copy(dice.dense(DType::Float8E4M3, {axes, half}, 0, 1), frequencies);
    const Tensor positions = integers(dice, device, {axes, rows, fed}, 0, 8000);
    const Rotation rotation{frequencies, dice.toss() ? 1 : 1.25};

    const Dims held{rows, kvHeads, fed + 5, 2 * half};
    const KeysAndValues cache{dice.dense(dtype, held), dice.dense(dtype, held)};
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
double attentionError(Dice& dice, Device device, DType dtype, bool isLong) {
    const int64_t rows = isLong ? 8 : dice.between(1, 2);
    const int64_t fed = isLong ? kernels::cuda::kMostVectors : dice.between(1, 3);
    const int64_t headDim = isLong ? 8 : dice.toss() ? dice.between(1, 256) : 32 << dice.between(0, 3);
    const int64_t keyCount = isLong ? dice.between(600, 1200) : dice.between(1, 200);
    const HeadMap map{isLong ? 0 : dice.between(0, 3), isLong ? 2 : dice.between(1, 6)};
    const int64_t heads = isLong ? 4 : dice.between(1, 9);
    const Dims held{rows, kernels::ceilDiv(map.firstQueryHead + heads, map.queriesPerKv), keyCount + 3, headDim};
    const KeysAndValues seen =
        KeysAndValues{dice.dense(dtype, held, -4, 4), dice.dense(dtype, held)}.slots({0, keyCount});
    const Tensor queries = dice.cut(dtype, {rows, fed, heads * headDim}).splitLast(headDim);
    const Tensor got = dice.cut(dtype, {rows, fed, heads * headDim}).splitLast(headDim), due = onHost(got);
    const Mask mask = anyMask(dice, device, rows, fed, keyCount);
    const double scale = 1 / std::sqrt(headDim);
    libtorch::attend(onHost(queries), onHost(seen.keys), onHost(seen.values), {onHost(mask.runs), keyCount}, map, scale,
                     due);
    return cuda::attend(queries, seen.keys, seen.values, mask, map, scale, got) ? errorOf(got, due) : HUGE_VAL;
}

/// The CPU's summaries are the measure here: a trace's digests must not depend on the device.
double summariesError(Dice& dice, Device device, DType dtype) {
    using kernels::Summary;
    constexpr int64_t kVectors = 4;
    const int64_t count = dice.toss() ? 2 : kernels::cuda::SummariesJob::kMostTensors + 2;
    const Tensor results = Tensor::allocate(device, DType::UInt8, {count * kVectors * int64_t{sizeof(Summary)}});
    std::vector<cuda::Summaries> tensors;
    std::vector<Summary> got(count * kVectors), due(got.size());
    for (int64_t index = 0; index < count; ++index) {
        const Dims shape{kVectors, dice.between(1, 700)};
        const auto& next = tensors.emplace_back(
            cuda::Summaries{dice.dense(dtype, shape), index % 2 == 0 ? Tensor() : dice.dense(dtype, shape), shape[1], 2,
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
    Dice dice(device, seed);
    const auto add = [&](const char* kernel, double error) { outcomes.push_back({kernel, dtype, error}); };
    add("norm", normError(dice, dtype, false));
    add("norm with residual", normError(dice, dtype, true));
    add("activation", activationError(dice, dtype));
    add("padding", paddingError(dice, device, dtype));
    add("rotation", rotationError(dice, device, dtype, false));
    add("rotation into the cache", rotationError(dice, device, dtype, true));
    add("attention", attentionError(dice, device, dtype, false));
    add("attention over a long context", attentionError(dice, device, dtype, true));
    add("summaries", summariesError(dice, device, dtype));
    return outcomes;
}

}  // namespace genscope::trials
