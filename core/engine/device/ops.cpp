#include "core/engine/device/ops.h"

#include <fmt/format.h>

#include "core/engine/device/cpu_ops.h"
#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/torch/ops.h"

namespace genscope::ops {
namespace {

/// Holds an op's operands to its first one, which decides the device.
class Check {
public:
    Check(const char* op, const Tensor& lead) : op_(op), lead_(lead) {}

    /// An optional operand may be undefined.
    const Check& near(const char* name, const Tensor& tensor) const {
        if (tensor.defined() && tensor.device() != lead_.device()) {
            fail(fmt::format("expected all tensors on {}, but {} is on {}", lead_.device().name(), name,
                             tensor.device().name()));
        }
        return *this;
    }

    const Check& shaped(const char* name, const Tensor& tensor, const Dims& shape) const {
        if (tensor.defined() && tensor.shape() != shape) {
            fail(fmt::format("expected {} of shape {}, got {}", name, formatShape(shape), formatShape(tensor.shape())));
        }
        return near(name, tensor);
    }

    const Check& typed(const char* name, const Tensor& tensor, const Dims& shape, DType dtype) const {
        if (tensor.dtype() != dtype) {
            fail(fmt::format("expected {} of type {}, got {}", name, nameOf(dtype), nameOf(tensor.dtype())));
        }
        return shaped(name, tensor, shape);
    }

    const Check& like(const char* name, const Tensor& tensor, const Dims& shape) const {
        return typed(name, tensor, shape, lead_.dtype());
    }

    const Check& covering(const Mask& mask, int64_t queries, int64_t keys) const {
        const Dims given{mask.runs.size(0), mask.runs.size(1), mask.keys};
        const Dims wanted{lead_.size(0), queries, keys};
        if (given != wanted) {
            fail(fmt::format("expected a mask of rows × queries × keys {}, got {}", formatShape(wanted),
                             formatShape(given)));
        }
        return near("the mask", mask.runs);
    }

    [[noreturn]] void fail(const std::string& problem) const { throw std::runtime_error(op_ + (": " + problem)); }

private:
    const char* op_;
    const Tensor& lead_;
};

thread_local int64_t copiesToHostMade = 0;

void requireWithin(const Indices& indices, int64_t size, const char* what) {
    // Checked here because a GPU answers a bad index by ending every later call too.
    for (const int64_t index : indices.onHost) {
        if (index < 0 || index >= size) {
            throw std::runtime_error(fmt::format("{} {} is out of range: the model has {}", what, index, size));
        }
    }
}

void checkNorm(const Tensor& x, const Norm& norm, const Tensor& out) {
    const Check check("norm", x);
    check.shaped("the weight", norm.weight, {x.size(-1)}).shaped("the bias", norm.bias, {x.size(-1)});
    check.shaped("the output", out, x.shape());
}

void checkRotation(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation) {
    const int64_t rows = queries.size(0);
    const int64_t fed = queries.size(1);
    const int64_t axes = rotation.frequencies.size(0);
    const Check check("rotary embedding", queries);
    check.like("keys", keys, {rows, fed, keys.size(2), queries.size(3)});
    check.typed("positions", positions, axes == 1 ? Dims{rows, fed} : Dims{axes, rows, fed}, DType::Int64);
    check.shaped("frequencies", rotation.frequencies, {axes, queries.size(3) / 2});
}

void copyAnywhere(const Tensor& from, const Tensor& to) {
    copiesToHostMade += from.device() != Device{} && to.device() == Device{} ? 1 : 0;
    if (!cpu::copy(from, to)) libtorch::copy(from, to);
}

template <typename T>
void writeAs(DType dtype, std::span<const T> values, const Tensor& to) {
    if (std::ssize(values) != to.count()) throw std::logic_error("the values do not fill " + to.describe());
    copyAnywhere(Tensor::borrow({}, dtype, to.shape(), values.data()), to);
}

}  // namespace

void copy(const Tensor& from, const Tensor& to) {
    Check("copy", to).shaped("the source", from, to.shape());
    if (from.data() != to.data() || from.dtype() != to.dtype() || from.strides() != to.strides())
        copyAnywhere(from, to);
}

void transfer(const Tensor& from, const Tensor& to) {
    if (from.shape() != to.shape()) Check("transfer", to).fail(from.describe() + " does not fit " + to.describe());
    copyAnywhere(from, to);
}

void zero(const Tensor& x) {
    if (!cpu::zero(x)) libtorch::zero(x);
}

Tensor clone(const Tensor& x) {
    if (!x.defined()) return {};
    Tensor twin = Tensor::allocate(x.device(), x.dtype(), x.shape());
    copy(x, twin);
    return twin;
}

void add(const Tensor& x, const Tensor& y, double scale) {
    Check("add", x).shaped("the addend", y, x.shape());
    if (!cpu::add(x, y, scale)) libtorch::add(x, y, scale);
}

void scale(const Tensor& x, double factor) {
    if (!cpu::scale(x, factor)) libtorch::scale(x, factor);
}

void activate(const Tensor& x, Activation activation) {
    if (cuda::serves(x.device()) && cuda::activate(x, {}, activation)) return;
    if (!cpu::activate(x, activation)) libtorch::activate(x, activation);
}

void gate(const Tensor& x, const Tensor& gate, Activation activation) {
    Check("gate", x).like("the gate", gate, x.shape());
    if (cuda::serves(x.device()) && cuda::activate(x, gate, activation)) return;
    if (!cpu::gate(x, gate, activation)) libtorch::gate(x, gate, activation);
}

void lookUp(const Tensor& table, const Indices& indices, const Tensor& out, const char* what) {
    const Check check(what, table);
    check.typed("indices", indices.values, Dims(std::span(out.shape()).first(out.rank() - 1)), DType::Int64);
    check.shaped("the output", out, out.shape().withLast(table.size(1)));
    requireWithin(indices, table.size(0), what);
    if (!cpu::lookUp(table, indices.values, out)) libtorch::lookUp(table, indices.values, out);
}

void addToRows(const Tensor& x, const Indices& indices, const Tensor& y, const Tensor& weights) {
    const Check check("add to rows", x);
    check.typed("indices", indices.values, {y.size(0)}, DType::Int64).shaped("weights", weights, {y.size(0)});
    check.shaped("the addend", y, {y.size(0), x.size(1)});
    requireWithin(indices, x.size(0), "row");
    if (!cpu::addToRows(x, indices.values, y, weights)) libtorch::addToRows(x, indices.values, y, weights);
}

void linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    const int64_t width = matrix.weight.size(0);
    const Check check("linear", x);
    check.shaped("the weight", matrix.weight, {width, x.size(-1)}).shaped("the bias", matrix.bias, {width});
    check.like("the output", out, x.shape().withLast(width));
    // cuBLAS is the better at weights that need no widening, unless a bias would cost it a second launch.
    const bool widens = matrix.weight.dtype() != x.dtype() || matrix.scale != 1;
    const bool suits = widens || (matrix.bias.defined() && matrix.weight.strides()[1] == 1);
    if (suits && cuda::serves(x.device()) && cuda::linear(x, matrix, out)) return;
    if (!cpu::linear(x, matrix, out)) libtorch::linear(x, matrix, out);
}

void normalize(const Tensor& x, const Norm& norm, const Tensor& out) {
    checkNorm(x, norm, out);
    if (cuda::serves(x.device()) && cuda::normalize(x, {}, {}, norm, out)) return;
    if (!cpu::normalize(x, norm, out)) libtorch::normalize(x, norm, out);
}

void addAndNormalize(const Tensor& x, const Tensor& addend, const Tensor& sum, const Norm& norm, const Tensor& out) {
    if (cuda::serves(x.device())) {
        Check("add", x).shaped("the addend", addend, x.shape()).like("the sum", sum, x.shape());
        checkNorm(sum, norm, out);
        if (cuda::normalize(x, addend, sum, norm, out)) return;
    }
    copy(x, sum);
    add(sum, addend);
    normalize(sum, norm, out);
}

void rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation) {
    checkRotation(queries, keys, positions, rotation);
    if (cuda::serves(queries.device()) && cuda::rotate(queries, keys, {}, positions, rotation, {keys.transposed(1, 2)}))
        return;
    if (!cpu::rotate(queries, keys, positions, rotation)) libtorch::rotate(queries, keys, positions, rotation);
}

void rotateAndStore(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& positions,
                    const Rotation& rotation, const KeysAndValues& slots) {
    const Tensor byHead = keys.transposed(1, 2);
    if (cuda::serves(queries.device())) {
        checkRotation(queries, keys, positions, rotation);
        Check("copy", keys)
            .like("values", values, keys.shape())
            .like("the keys' slots", slots.keys, byHead.shape())
            .like("the values' slots", slots.values, byHead.shape());
        if (cuda::rotate(queries, keys, values, positions, rotation, slots)) return;
    }
    rotate(queries, keys, positions, rotation);
    copy(byHead, slots.keys);
    copy(values.transposed(1, 2), slots.values);
}

void attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    const Check check("attention", queries);
    check.like("keys", keys, {queries.size(0), keys.size(1), keys.size(2), queries.size(3)});
    check.like("values", values, keys.shape()).like("the output", out, queries.shape());
    check.covering(mask, queries.size(1), keys.size(2));
    const int64_t needed = (heads.firstQueryHead + queries.size(2) - 1) / heads.queriesPerKv + 1;
    if (keys.size(1) < needed) check.fail(fmt::format("expected {} KV heads, got {}", needed, keys.size(1)));
    if (cuda::serves(queries.device()) && cuda::attend(queries, keys, values, mask, heads, scale, out)) return;
    if (!cpu::attend(queries, keys, values, mask, heads, scale, out))
        libtorch::attend(queries, keys, values, mask, heads, scale, out);
}

void zeroPadding(const Tensor& x, const Mask& mask) {
    Check("padding", x).covering(mask, 1, x.size(1));
    if (cuda::serves(x.device()) && cuda::zeroPadding(x, mask)) return;
    if (!cpu::zeroPadding(x, mask)) libtorch::zeroPadding(x, mask);
}

void convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    const int64_t kernel = convolution.weight.size(1);
    const Dims window{x.size(0), kernel - 1, x.size(2)};
    const Check check("convolution", x);
    check.shaped("the weight", convolution.weight, {x.size(2), kernel})
        .shaped("the bias", convolution.bias, {x.size(2)});
    check.like("the state", windowBefore, window).like("the next state", windowAfter, window);
    check.like("the output", out, x.shape());
    if (cuda::serves(x.device()) && cuda::convolve(x, convolution, windowBefore, windowAfter, out)) return;
    if (!cpu::convolve(x, convolution, windowBefore, windowAfter, out))
        libtorch::convolve(x, convolution, windowBefore, windowAfter, out);
}

void scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out, kernels::Summary* summaries) {
    const Tensor& x = inputs.x;
    const int64_t heads = x.size(2);
    const Dims state{x.size(0), heads, x.size(3), inputs.b.size(3)};
    const Check check("scan", x);
    check.like("dt", inputs.step, {x.size(0), x.size(1), heads}).like("the output", out, x.shape());
    check.like("B", inputs.b, {x.size(0), x.size(1), inputs.b.size(2), state[3]}).like("C", inputs.c, inputs.b.shape());
    check.near("A", ssm.decayRate).shaped("D", ssm.skip, {heads}).shaped("the bias of dt", ssm.stepBias, {heads});
    check.typed("the state", stateBefore, state, DType::Float32)
        .typed("the next state", stateAfter, state, DType::Float32);
    if (cuda::serves(x.device()) && cuda::scan(inputs, ssm, stateBefore, stateAfter, out)) return;
    if (cpu::scanAndSummarize(inputs, ssm, stateBefore, stateAfter, out, summaries)) return;
    libtorch::scan(inputs, ssm, stateBefore, stateAfter, out);
    if (summaries == nullptr) return;
    kernels::cpu::summarize(
        {stateAfter.data<float>(), stateBefore.data<float>(), state[0] * heads, state[2] * state[3], heads}, summaries);
}

void write(std::span<const float> values, const Tensor& to) {
    writeAs(DType::Float32, values, to);
}

void write(std::span<const int64_t> values, const Tensor& to) {
    writeAs(DType::Int64, values, to);
}

std::vector<float> readFloats(const Tensor& from) {
    std::vector<float> values(from.count());
    copyAnywhere(from, Tensor::borrow({}, DType::Float32, from.shape(), values.data()));
    return values;
}

int64_t copiesToHost() {
    return copiesToHostMade;
}

}  // namespace genscope::ops
