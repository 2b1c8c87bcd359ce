#pragma once

#include "core/engine/model/linear.h"

namespace genscope {

/// The part of a Mamba module that remembers: its convolution and its scan, on one shard.
class Recurrence {
public:
    /// `channels` go through the convolution. `ssm` lacks only its skip weights.
    Recurrence(const SsmSpec& spec, int64_t channels, Ssm ssm, Weights& weights, Device device);

    /// Starts the step. Takes and gives [rows, fed, channels], and zeroes the padding in both.
    Tensor convolve(const Tensor& x, size_t shard, Pass& pass) const;

    /// Ends the step, and records the state. Gives [rows, fed, heads × head_dim].
    Tensor scan(const ScanInputs& inputs, size_t shard, Pass& pass) const;

    /// How many figures a row's state is summed up in: one for each head, or for each band of Mamba's many channels.
    static int64_t bandsOf(const SsmSpec& spec);

private:
    SsmSpec spec_;
    Convolution convolution_;
    Ssm ssm_;
};

}  // namespace genscope
