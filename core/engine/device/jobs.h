#pragma once

#include <optional>

#include "core/engine/device/operands.h"
#include "kernels/any_type.h"

/// Checked operands as the kernels take them. Each gives nothing for a layout that the kernels do not handle.
namespace genscope::jobs {

template <typename T>
inline constexpr DType kTypeOf = std::is_same_v<T, float>               ? DType::Float32
                                 : std::is_same_v<T, kernels::BFloat16> ? DType::BFloat16
                                                                        : DType::Float16;

std::optional<kernels::Element> elementOf(DType dtype);

/// The distance between vectors, if the last `axes` axes are contiguous and all the others step evenly.
std::optional<int64_t> vectorStride(const Tensor& x, int axes);

/// Collects whether every operand of one job suits its kernel.
class Reader {
public:
    template <typename T = float>
    kernels::Vectors<T> vectors(const Tensor& x, int axes = 1) {
        const auto stride = vectorStride(x, axes);
        require(stride && x.dtype() == kTypeOf<T>);
        return {x.data<T>(), stride.value_or(0)};
    }

    /// Null for an operand that is left out.
    template <typename T = float>
    T* dense(const Tensor& x, DType dtype = kTypeOf<T>) {
        require(!x.defined() || (x.dtype() == dtype && x.isContiguous()));
        return x.data<T>();
    }

    kernels::AnyPointer anyPointer(const Tensor& x);
    /// Null for an operand that is left out.
    kernels::AnyVectors anyVectors(const Tensor& x, int axes = 1);
    kernels::KvView kvView(const Tensor& x);

    void require(bool holds) { suits_ = suits_ && holds; }

    template <typename Job>
    std::optional<Job> accept(const Job& job) const {
        return suits_ ? std::optional(job) : std::nullopt;
    }

private:
    bool suits_ = true;
};

/// Calls `use` with a value of the type of `x`, and gives its answer.
template <typename Use>
bool withTypeOf(const Tensor& x, Use use) {
    if (x.dtype() == DType::BFloat16) return use(kernels::BFloat16());
    return x.dtype() == DType::Float16 ? use(kernels::Float16()) : use(0.0F);
}

// These only collect in `read` whether the operands suit, since a GPU's jobs add others.
kernels::PairJob pair(Reader& read, const Tensor& x, const Tensor& y);
kernels::NormJob norm(Reader& read, const Tensor& x, const Norm& norm, const Tensor& out);
kernels::RotationJob rotation(Reader& read, const Tensor& queries, const Tensor& keys, const Tensor& positions,
                              const Rotation& rotation);
kernels::AttentionJob attention(Reader& read, const Tensor& queries, const KeysAndValues& seen, const Mask& mask,
                                HeadMap heads, double scale, const Tensor& out);

template <typename T>
std::optional<kernels::LinearJob<T>> linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    const Tensor& weight = matrix.weight;
    const auto element = elementOf(weight.dtype());
    const bool transposed = weight.strides()[1] != 1;
    if (!element || x.count() == 0 || (transposed && weight.strides()[0] != 1)) return std::nullopt;
    Reader read;
    return read.accept(kernels::LinearJob<T>{
        read.vectors<T>(x), read.vectors<T>(out), x.count() / x.size(-1), x.size(-1), out.size(-1), weight.data(),
        *element, weight.strides()[transposed ? 1 : 0], transposed, matrix.scale, read.dense(matrix.bias)});
}

template <typename T>
std::optional<kernels::ConvolutionJob<T>> convolution(const Tensor& x, const Convolution& convolution,
                                                      const Tensor& windowBefore, const Tensor& windowAfter,
                                                      const Tensor& out) {
    Reader read;
    read.require(x.data() != out.data());
    return read.accept(kernels::ConvolutionJob<T>{read.vectors<T>(x), read.vectors<T>(out), x.size(0), x.size(1),
                                                  x.size(2), convolution.weight.size(1), read.dense(convolution.weight),
                                                  read.dense(convolution.bias), read.dense<T>(windowBefore),
                                                  read.dense<T>(windowAfter)});
}

template <typename T>
std::optional<kernels::ScanJob<T>> scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore,
                                        const Tensor& stateAfter, const Tensor& out) {
    const Tensor& x = inputs.x;
    const int64_t groups = inputs.b.size(2);
    const int64_t stateSize = inputs.b.size(3);
    const bool ratePerState = ssm.decayRate.size(1) != 1;
    Reader read;
    read.require(groups > 0 && x.size(2) % groups == 0 && ssm.minStep <= ssm.maxStep);
    read.require(ssm.decayRate.shape() == Dims{x.size(2), ratePerState ? stateSize : 1});
    return read.accept(
        kernels::ScanJob<T>{read.vectors<T>(x, 2), read.vectors<T>(inputs.step), read.vectors<T>(inputs.b, 2),
                            read.vectors<T>(inputs.c, 2), read.vectors<T>(out, 2), x.size(0), x.size(1), x.size(2),
                            x.size(3), groups, stateSize, read.dense(ssm.decayRate), ratePerState, read.dense(ssm.skip),
                            read.dense(ssm.stepBias), static_cast<float>(ssm.minStep), static_cast<float>(ssm.maxStep),
                            read.dense(stateBefore), read.dense(stateAfter)});
}

}  // namespace genscope::jobs
