#pragma once

#include "kernels/cpu/kernels.h"

/// The two methods behind `linear`.
namespace genscope::kernels::cpu {

/// A `LinearJob` whose inputs are float32, or bfloat16 if they are to be multiplied in pairs.
struct Product {
    AnyVectors x, out;
    int64_t count, inputs, outputs;
    const void* weight;
    Element element;
    int64_t weightStride;
    bool transposed;
    float scale;
    const float* bias;

    bool isPaired() const { return x.first.element == Element::BFloat16; }
};

/// For a few vectors, where the cost is the weights' trip from memory. It pairs only untransposed bfloat16 weights.
void multiplyStreaming(const Product& job);
/// For many, where it is the arithmetic. It pairs any weights that bfloat16 holds exactly.
void multiplyTiled(const Product& job);

}  // namespace genscope::kernels::cpu
