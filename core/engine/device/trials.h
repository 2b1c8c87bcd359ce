#pragma once

#include <random>
#include <vector>

#include "core/engine/device/operands.h"

/// Holds kernels to LibTorch on seeded random operands of odd sizes: on first use of a GPU, in `genscope-cli doctor`,
/// and in the tests.
namespace genscope::trials {

class RandomOperands {
public:
    RandomOperands(Device device, std::uint32_t seed) : device_(device), engine_(seed) {}

    /// Both ends included.
    int64_t between(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(engine_); }
    bool toss() { return between(0, 1) == 1; }

    Tensor dense(DType dtype, const Dims& shape, float least = -1, float most = 1);
    /// Perhaps some columns of a wider tensor, as the modules pass.
    Tensor cut(DType dtype, const Dims& shape);

private:
    Device device_;
    std::mt19937 engine_;
};

/// The largest difference, over the largest value due or 1. Infinite if the two differ in what is not finite.
double errorOf(const Tensor& got, const Tensor& due);
/// A few roundings of the type.
double toleranceOf(DType dtype);

/// The kernels that both the CPU and CUDA have. Each returns false if it does not take its operands.
struct Kernels {
    bool (*linear)(const Tensor&, const Matrix&, const Tensor&);
    bool (*convolve)(const Tensor&, const Convolution&, const Tensor&, const Tensor&, const Tensor&);
    bool (*scan)(const ScanInputs&, const Ssm&, const Tensor&, const Tensor&, const Tensor&);
};

struct Outcome {
    std::string kernel;
    DType dtype;
    double error;  // infinite if the kernel refused

    bool agrees() const { return error <= toleranceOf(dtype); }
};

/// One trial of each kernel with activations of `dtype`. The linear layer gets up to `mostVectors` of them.
std::vector<Outcome> compare(const Kernels& kernels, Device device, DType dtype, std::uint32_t seed,
                             int64_t mostVectors);

/// One trial of each kernel in kernels/cuda. On a CPU device the host runs them.
std::vector<Outcome> compareCudaKernels(Device device, DType dtype, std::uint32_t seed);

/// The worst of a few trials for each kernel that `device` uses and each type; none if it uses no kernel.
std::vector<Outcome> compareOn(Device device);

}  // namespace genscope::trials
