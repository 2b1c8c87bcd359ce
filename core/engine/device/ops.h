#pragma once

#include <span>
#include <vector>

#include "core/engine/device/operands.h"
#include "kernels/summaries.h"

/// Everything that a forward pass computes. Each op checks shapes, types and devices, throws `std::runtime_error` if
/// they disagree, and hands the arithmetic to an implementation. Results go into buffers that the caller provides.
namespace genscope::ops {

/// Converts between types, on one device. A copy of a tensor to itself does nothing.
void copy(const Tensor& from, const Tensor& to);
/// The only op that crosses devices.
void transfer(const Tensor& from, const Tensor& to);
void zero(const Tensor& x);
/// A contiguous copy on the same device.
Tensor clone(const Tensor& x);

/// x += y × scale
void add(const Tensor& x, const Tensor& y, double scale = 1);
void scale(const Tensor& x, double factor);
void activate(const Tensor& x, Activation activation);
/// x *= activation(gate)
void gate(const Tensor& x, const Tensor& gate, Activation activation);

/// out[..., :] = table[indices[...], :]. An index outside the table throws, with `what` in the message.
void lookUp(const Tensor& table, const Indices& indices, const Tensor& out, const char* what);
/// x[indices[i], :] += y[i, :] × weights[i]
void addToRows(const Tensor& x, const Indices& indices, const Tensor& y, const Tensor& weights);

void linear(const Tensor& x, const Matrix& matrix, const Tensor& out);
void normalize(const Tensor& x, const Norm& norm, const Tensor& out);
/// sum = x + addend, and out = norm(sum). The sum may take the place of x.
void addAndNormalize(const Tensor& x, const Tensor& addend, const Tensor& sum, const Norm& norm, const Tensor& out);

/// Turns queries and keys [rows, fed, heads, head_dim] in place. Positions are [rows, fed] or [axes, rows, fed].
void rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation);
/// The same, but the turned keys go to a cache's slots, and the values with them. What `keys` then holds is undefined.
void rotateAndStore(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& positions,
                    const Rotation& rotation, const KeysAndValues& slots);

/// Queries and out are [rows, fed, heads, head_dim]; keys and values are [rows, kv_heads, keys, head_dim].
void attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out);

/// Zeroes the positions of x [rows, fed, width] that the mask's one query does not see.
void zeroPadding(const Tensor& x, const Mask& mask);

/// Causal and depthwise, over [rows, fed, channels]. The windows [rows, kernel - 1, channels] hold the last inputs.
void convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out);

/// The selective scan. States are float32 [rows, heads, head_dim, state]; out is shaped like `inputs.x`. On a CPU,
/// `summaries` may ask for one of each head's change of state, which costs less there than it does afterwards.
void scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out, kernels::Summary* summaries = nullptr);

/// Host values to and from any device, converted to and from the tensor's type.
void write(std::span<const float> values, const Tensor& to);
void write(std::span<const int64_t> values, const Tensor& to);
std::vector<float> readFloats(const Tensor& from);

/// How many copies this thread has made from other devices to `cpu:0`. Each one waits for a GPU.
int64_t copiesToHost();

}  // namespace genscope::ops
