#pragma once

#include <limits>

#include "core/engine/device/tensor.h"
#include "kernels/jobs.h"

/// The weights and settings that ops take. Matrices keep the type that the checkpoint stores; the rest is float32.
namespace genscope {

using Activation = kernels::Curve;

struct Matrix {
    Tensor weight;  // [out, in], which stands for weight × scale
    float scale = 1;
    Tensor bias;  // [out], optional
};

struct Norm {
    Tensor weight;  // [width]
    Tensor bias;    // [width]; with it this is a layer norm, without it an RMS norm
    double epsilon = 0;
    int64_t groups = 1;
};

struct Rotation {
    Tensor frequencies;  // [position axes, head_dim / 2]; each pair of channels turns with one axis
    double scale = 1;
};

/// int64 values on a device, and the same on the host, where they can be checked without waiting for a GPU.
struct Indices {
    Tensor values;
    std::span<const int64_t> onHost;
};

/// Which of `keys` keys each query sees.
struct Mask {
    Tensor runs;  // int64 [rows, queries, runs, 2], begin and end; unused runs are empty
    int64_t keys = 0;
};

struct KeysAndValues {
    Tensor keys;  // [rows, heads, slots, head_dim]
    Tensor values;

    KeysAndValues slots(Range range) const { return {keys.narrow(2, range), values.narrow(2, range)}; }
    int64_t slotCount() const { return keys.defined() ? keys.size(2) : 0; }
};

/// Query head `h` reads KV head `(firstQueryHead + h) / queriesPerKv`.
struct HeadMap {
    int64_t firstQueryHead = 0;
    int64_t queriesPerKv = 1;
};

struct Convolution {
    Tensor weight;  // [channels, kernel]
    Tensor bias;    // [channels], optional
};

struct Ssm {
    Tensor decayRate;  // A, negative: [heads, 1] or [heads, state]
    Tensor skip;       // D: [heads]
    Tensor stepBias;   // [heads], optional
    double minStep = 0;
    double maxStep = std::numeric_limits<double>::infinity();
};

struct ScanInputs {
    Tensor x;     // [rows, fed, heads, head_dim]
    Tensor step;  // dt before its bias and softplus: [rows, fed, heads]
    Tensor b;     // [rows, fed, groups, state]
    Tensor c;     // likewise
};

}  // namespace genscope
