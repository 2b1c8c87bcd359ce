#pragma once

#include "core/engine/device/operands.h"
#include "kernels/summaries.h"

/// core/engine/device/ops.h by the kernels in kernels/cpu. Operands have already been checked. Each does nothing and
/// returns false unless they are in host memory, with a type and a layout that its kernel takes.
namespace genscope::cpu {

/// False with GENSCOPE_KERNELS=off, which leaves every op to LibTorch, on the CPU and on GPUs.
bool kernelsAreWanted();

bool copy(const Tensor& from, const Tensor& to);
bool zero(const Tensor& x);
bool add(const Tensor& x, const Tensor& y, double scale);
bool scale(const Tensor& x, double factor);
bool activate(const Tensor& x, Activation activation);
bool gate(const Tensor& x, const Tensor& gate, Activation activation);
bool lookUp(const Tensor& table, const Tensor& indices, const Tensor& out);
bool addToRows(const Tensor& x, const Tensor& indices, const Tensor& y, const Tensor& weights);
bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out);
bool normalize(const Tensor& x, const Norm& norm, const Tensor& out);
bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation);
bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out);
bool zeroPadding(const Tensor& x, const Mask& mask);
bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out);
bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out);
bool scanAndSummarize(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
                      const Tensor& out, kernels::Summary* heads);

}  // namespace genscope::cpu
