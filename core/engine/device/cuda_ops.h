#pragma once

#include <string>

#include "core/engine/device/operands.h"
#include "kernels/summaries.h"

/// The ops that have kernels in kernels/cuda. Operands have already been checked. Each does nothing and returns false
/// unless its kernel takes their type and layout. With operands on the CPU, the host runs the kernel lane by lane.
namespace genscope::cuda {

bool kernelsWereBuilt();

/// Why no GPU works here, if none does.
std::string whyNoGpu();

/// Whether `device` is a GPU on which the kernels run and agree with LibTorch. Each GPU is tried once, and a failure
/// gives a warning.
bool kernelsWork(Device device);

/// Whether the ops go to these kernels: on such a GPU, and with GENSCOPE_KERNELS=cuda on the CPU too.
bool serves(Device device);

bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out);
/// `addend` and `sum` are optional.
bool normalize(const Tensor& x, const Tensor& addend, const Tensor& sum, const Norm& norm, const Tensor& out);
/// `gate` is optional.
bool activate(const Tensor& x, const Tensor& gate, Activation activation);
/// `values` and `to.values` are optional.
bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& positions,
            const Rotation& rotation, const KeysAndValues& to);
bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out);
bool zeroPadding(const Tensor& x, const Mask& mask);
bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out);
bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out);

/// A `kernels::SummaryJob` of contiguous tensors in any type of arithmetic.
struct Summaries {
    Tensor values, previous;
    int64_t width, perDigest;
    kernels::Summary* results;
};
/// They are all on one device, and take one launch for each 60.
void summarize(std::span<const Summaries> tensors);

}  // namespace genscope::cuda
