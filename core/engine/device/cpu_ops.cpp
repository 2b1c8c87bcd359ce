#include "core/engine/device/cpu_ops.h"

#include <cstdlib>
#include <cstring>

#include "core/engine/device/jobs.h"
#include "kernels/cpu/kernels.h"

namespace genscope::cpu {
namespace {

namespace tuned = kernels::cpu;

bool isHere(const Tensor& x) {
    static const bool usable = kernelsAreWanted() && !tuned::instructionSets().empty();
    return usable && !x.device().isCuda && x.rank() > 0 && x.count() > 0;
}

template <typename Job, typename Kernel, typename... More>
bool run(const std::optional<Job>& job, Kernel kernel, More... more) {
    if (job) kernel(*job, more...);
    return job.has_value();
}

/// Calls `use` with a value of the type of `x`, and gives its answer.
template <typename Use>
bool withTypeOf(const Tensor& x, Use use) {
    if (!isHere(x)) return false;
    if (x.dtype() == DType::BFloat16) return use(kernels::BFloat16());
    return x.dtype() == DType::Float16 ? use(kernels::Float16()) : use(0.0F);
}

tuned::AnyPointer pointerTo(const Tensor& x, jobs::Reader& read) {
    const auto element = jobs::elementOf(x.dtype());
    read.require(element && sizeOf(x.dtype()) > 1);
    return {x.data(), element.value_or(kernels::Element::Float32)};
}

tuned::AnyVectors vectorsOf(const Tensor& x, jobs::Reader& read, int axes = 1) {
    const auto stride = jobs::vectorStride(x, axes);
    read.require(stride.has_value());
    return {pointerTo(x, read), stride.value_or(0)};
}

std::optional<tuned::PairJob> pairOf(const Tensor& x, const Tensor& y = {}) {
    if (!isHere(x)) return std::nullopt;
    jobs::Reader read;
    return read.accept(tuned::PairJob{vectorsOf(x, read), y.defined() ? vectorsOf(y, read) : tuned::AnyVectors{},
                                      x.count() / x.size(-1), x.size(-1)});
}

bool convert(const Tensor& from, const Tensor& to) {
    if (run(pairOf(to, from), tuned::convert)) return true;
    return from.rank() == 2 && from.dtype() == DType::Float32 &&
           run(pairOf(to.transposed(0, 1), from), tuned::convertTransposed);
}

tuned::Curve curveOf(Activation activation) {
    switch (activation) {
        case Activation::Silu: return tuned::Curve::Silu;
        case Activation::Gelu: return tuned::Curve::Gelu;
        case Activation::GeluTanh: return tuned::Curve::GeluTanh;
        case Activation::Relu: return tuned::Curve::Relu;
        case Activation::ReluSquared: return tuned::Curve::ReluSquared;
        case Activation::Tanh: return tuned::Curve::Tanh;
    }
    throw std::logic_error("unknown activation");
}

/// Calls `use` with the bytes of each vector along the last axis of two tensors of one shape and type.
template <typename Use>
void forVectors(const Tensor& a, const Tensor& b, char* inA, char* inB, int64_t axis, int64_t size, const Use& use) {
    if (axis == a.rank() - 1) return use(inA, inB, a.shape()[axis] * size);
    for (int64_t index = 0; index < a.shape()[axis]; ++index) {
        forVectors(a, b, inA + index * a.strides()[axis] * size, inB + index * b.strides()[axis] * size, axis + 1, size,
                   use);
    }
}

template <typename Use>
bool forVectors(const Tensor& a, const Tensor& b, const Use& use) {
    if (!isHere(a) || !isHere(b) || a.dtype() != b.dtype()) return false;
    if (a.isContiguous() && b.isContiguous()) {
        use(a.data<char>(), b.data<char>(), a.bytes());
        return true;
    }
    if (a.strides()[a.rank() - 1] != 1 || b.strides()[b.rank() - 1] != 1) return false;
    forVectors(a, b, a.data<char>(), b.data<char>(), 0, sizeOf(a.dtype()), use);
    return true;
}

tuned::KvView viewOf(const Tensor& x, jobs::Reader& read) {
    read.require(x.strides()[3] == 1 || x.size(3) == 1);
    return {pointerTo(x, read), x.strides()[0], x.strides()[1], x.strides()[2]};
}

}  // namespace

bool kernelsAreWanted() {
    const char* setting = std::getenv("GENSCOPE_KERNELS");
    return setting == nullptr || std::string_view(setting) != "off";
}

bool copy(const Tensor& from, const Tensor& to) {
    if (from.dtype() != to.dtype()) return isHere(from) && convert(from, to);
    return forVectors(from, to, [](char* source, char* target, int64_t bytes) { std::memmove(target, source, bytes); });
}

bool zero(const Tensor& x) {
    return forVectors(x, x, [](char* target, char*, int64_t bytes) { std::memset(target, 0, bytes); });
}

bool add(const Tensor& x, const Tensor& y, double scale) {
    return run(pairOf(x, y), tuned::combine, 1.0F, static_cast<float>(scale));
}

bool scale(const Tensor& x, double factor) {
    return run(pairOf(x), tuned::combine, static_cast<float>(factor), 0.0F);
}

bool activate(const Tensor& x, Activation activation) {
    return run(pairOf(x), tuned::activate, curveOf(activation));
}

bool gate(const Tensor& x, const Tensor& gate, Activation activation) {
    return run(pairOf(x, gate), tuned::activate, curveOf(activation));
}

bool lookUp(const Tensor& table, const Tensor& indices, const Tensor& out) {
    const auto rows = pairOf(table), target = pairOf(out);
    if (!rows || !target || !indices.isContiguous()) return false;
    for (int64_t index = 0; index < target->count; ++index)
        tuned::convert({{target->x[index]}, {rows->x[indices.data<int64_t>()[index]]}, 1, target->width});
    return true;
}

bool addToRows(const Tensor& x, const Tensor& indices, const Tensor& y, const Tensor& weights) {
    const auto pair = pairOf(x, y);
    if (!pair || !indices.isContiguous() || !weights.isContiguous() || weights.dtype() != DType::Float32) return false;
    for (int64_t row = 0; row < y.size(0); ++row) {
        tuned::combine({{pair->x[indices.data<int64_t>()[row]]}, {pair->y[row]}, 1, pair->width}, 1,
                       weights.data<float>()[row]);
    }
    return true;
}

bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    return withTypeOf(x, [&]<typename T>(T) { return run(jobs::linear<T>(x, matrix, out), tuned::linear); });
}

bool normalize(const Tensor& x, const Norm& norm, const Tensor& out) {
    if (!isHere(x)) return false;
    const int64_t groups = norm.bias.defined() ? 1 : norm.groups;
    jobs::Reader read;
    read.require(groups > 0 && x.size(-1) % groups == 0);
    return run(
        read.accept(tuned::NormJob{vectorsOf(x, read), vectorsOf(out, read), x.count() / x.size(-1), x.size(-1), groups,
                                   read.dense(norm.weight), read.dense(norm.bias), static_cast<float>(norm.epsilon)}),
        tuned::normalize);
}

bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation) {
    if (!isHere(queries) || queries.size(3) % 2 != 0) return false;
    jobs::Reader read;
    return run(read.accept(tuned::RotationJob{vectorsOf(queries, read, 2), vectorsOf(keys, read, 2),
                                              queries.size(0) * queries.size(1), queries.size(2), keys.size(2),
                                              queries.size(3) / 2, rotation.frequencies.size(0),
                                              read.dense<int64_t>(positions, DType::Int64),
                                              read.dense(rotation.frequencies), static_cast<float>(rotation.scale)}),
               tuned::rotate);
}

bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    if (!isHere(queries) || heads.firstQueryHead < 0) return false;
    jobs::Reader read;
    return run(read.accept(tuned::AttentionJob{vectorsOf(queries, read, 2), vectorsOf(out, read, 2), viewOf(keys, read),
                                               viewOf(values, read), queries.size(0), queries.size(1), queries.size(2),
                                               queries.size(3), keys.size(2), heads.firstQueryHead, heads.queriesPerKv,
                                               read.dense<int64_t>(mask.runs, DType::Int64), mask.runs.size(2),
                                               static_cast<float>(scale)}),
               tuned::attend);
}

bool zeroPadding(const Tensor& x, const Mask& mask) {
    const auto job = pairOf(x);
    if (!job || mask.runs.dtype() != DType::Int64 || !mask.runs.isContiguous()) return false;
    const int64_t runs = mask.runs.size(2);
    for (int64_t vector = 0; vector < job->count; ++vector) {
        const int64_t* ends = mask.runs.data<int64_t>() + 2 * runs * (vector / mask.keys);
        bool seen = false;
        for (int64_t run = 0; run < runs; ++run)
            seen = seen || Range{ends[2 * run], ends[2 * run + 1]}.contains(vector % mask.keys);
        if (!seen) std::memset(job->x[vector].data, 0, job->width * sizeOf(x.dtype()));
    }
    return true;
}

bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    return withTypeOf(x, [&]<typename T>(T) {
        return run(jobs::convolution<T>(x, convolution, windowBefore, windowAfter, out), tuned::convolve);
    });
}

bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    return withTypeOf(inputs.x, [&]<typename T>(T) {
        return run(jobs::scan<T>(inputs, ssm, stateBefore, stateAfter, out), tuned::scan);
    });
}

}  // namespace genscope::cpu
