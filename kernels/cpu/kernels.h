#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/jobs.h"

/// Float32 arithmetic in the widest vectors that this CPU has. Results do not depend on the number of threads.
namespace genscope::kernels::cpu {

/// The instruction sets that were built and that this CPU runs, best first. Without one, call nothing that takes a job.
const std::vector<std::string>& instructionSets();
/// For tests. The best one is used otherwise.
void useInstructionSet(const std::string& name);

enum class Curve : std::uint8_t { Silu, Gelu, GeluTanh, Relu, ReluSquared, Tanh };

/// `count` vectors of `width` floats, changed in place, and as many that go with them.
struct PairJob {
    Vectors<float> x, y;
    int64_t count, width;
};

struct NormJob {
    Vectors<float> x, out;
    int64_t count, width, groups;
    const float* weight;
    const float* bias;  // makes it a layer norm
    float epsilon;
};

struct RotationJob {
    Vectors<float> queries, keys;
    int64_t count, queryHeads, keyHeads, half, axes;
    const int64_t* positions;  // [axes, count]
    const float* frequencies;  // [axes, half]
    float scale;
};

/// [rows, kv_heads, keys, head_dim], with any strides but the last.
struct KvView {
    float* data;
    int64_t rowStride, headStride, keyStride;

    Vectors<float> of(int64_t row, int64_t head) const {
        return {data + row * rowStride + head * headStride, keyStride};
    }
};

struct AttentionJob {
    Vectors<float> queries, out;
    KvView keys, values;
    int64_t rows, fed, heads, headDim, keyCount;
    int64_t firstQueryHead, queriesPerKv;
    const int64_t* runs;  // [rows, fed, runCount, 2], in any order; they may overlap, or pass the keys' ends
    int64_t runCount;
    float scale;
};

void linear(const LinearJob<float>& job);
void attend(const AttentionJob& job);
void convolve(const ConvolutionJob<float>& job);
void scan(const ScanJob<float>& job);
void normalize(const NormJob& job);
void rotate(const RotationJob& job);
/// x = x × xScale + y × yScale; y is optional.
void combine(const PairJob& job, float xScale, float yScale);
/// x = curve(x), or with y, x × curve(y).
void activate(const PairJob& job, Curve curve);

/// The sum of exp(value - shift). It runs on any CPU.
double sumOfExponentials(std::span<const float> values, float shift);
/// The index of the first value that is above `bound` or a NaN, or else the count. It runs on any CPU.
int64_t firstAbove(std::span<const float> values, float bound);

}  // namespace genscope::kernels::cpu
