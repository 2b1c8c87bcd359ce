#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/jobs.h"

/// Arithmetic in the widest vectors that this CPU has. Activations are float32, bfloat16 or float16, and sums are
/// always float32. Results do not depend on the number of threads.
namespace genscope::kernels::cpu {

/// The instruction sets that were built and that this CPU runs, best first. Without one, call nothing that takes a job.
const std::vector<std::string>& instructionSets();
/// For tests. The best one is used otherwise.
void useInstructionSet(const std::string& name);
/// Whether the set in use has dot products of bfloat16 pairs. Without them, such values are widened first.
bool multipliesPairs();

template <template <typename> class Job>
using OfAnyType = std::variant<Job<float>, Job<BFloat16>, Job<Float16>>;

/// Points to float32, bfloat16 or float16 values.
struct AnyPointer {
    void* data;
    Element element;

    AnyPointer operator+(int64_t count) const {
        return {static_cast<char*>(data) + count * (element == Element::Float32 ? 4 : 2), element};
    }
};

/// `Vectors` of one of those types.
struct AnyVectors {
    AnyPointer first;
    int64_t stride;

    AnyPointer operator[](int64_t index) const { return first + index * stride; }
    bool isGiven() const { return first.data != nullptr; }
    template <typename T>
    Vectors<T> as() const {
        return {static_cast<T*>(first.data), stride};
    }
};

enum class Curve : std::uint8_t { Silu, Gelu, GeluTanh, Relu, ReluSquared, Tanh };

/// `count` vectors of `width` values, changed in place, and as many that go with them.
struct PairJob {
    AnyVectors x, y;
    int64_t count, width;
};

struct NormJob {
    AnyVectors x, out;
    int64_t count, width, groups;
    const float* weight;
    const float* bias;  // makes it a layer norm
    float epsilon;
};

struct RotationJob {
    AnyVectors queries, keys;
    int64_t count, queryHeads, keyHeads, half, axes;
    const int64_t* positions;  // [axes, count]
    const float* frequencies;  // [axes, half]
    float scale;
};

/// [rows, kv_heads, keys, head_dim], with any strides but the last.
struct KvView {
    AnyPointer first;
    int64_t rowStride, headStride, keyStride;

    AnyVectors of(int64_t row, int64_t head) const {
        return {first + (row * rowStride + head * headStride), keyStride};
    }
};

/// Queries, keys and values are of one type.
struct AttentionJob {
    AnyVectors queries, out;
    KvView keys, values;
    int64_t rows, fed, heads, headDim, keyCount;
    int64_t firstQueryHead, queriesPerKv;
    const int64_t* runs;  // [rows, fed, runCount, 2], in any order; they may overlap, or pass the keys' ends
    int64_t runCount;
    float scale;
};

void linear(const OfAnyType<LinearJob>& job);
void attend(const AttentionJob& job);
void convolve(const OfAnyType<ConvolutionJob>& job);
void scan(const OfAnyType<ScanJob>& job);
void normalize(const NormJob& job);
void rotate(const RotationJob& job);
/// x = y, rounded to the nearest.
void convert(const PairJob& job);
/// The same from float32, where y is `width` vectors of `count` values: x[i][j] = y[j][i].
void convertTransposed(const PairJob& job);
/// x = x × xScale + y × yScale; y is optional.
void combine(const PairJob& job, float xScale, float yScale);
/// x = curve(x), or with y, x × curve(y).
void activate(const PairJob& job, Curve curve);

/// The sum of exp(value - shift). It runs on any CPU.
double sumOfExponentials(std::span<const float> values, float shift);
/// The index of the first value that is above `bound` or a NaN, or else the count. It runs on any CPU.
int64_t firstAbove(std::span<const float> values, float bound);

}  // namespace genscope::kernels::cpu
