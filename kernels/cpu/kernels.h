#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/any_type.h"
#include "kernels/summaries.h"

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

void linear(const OfAnyType<LinearJob>& job);
void attend(const AttentionJob& job);
void convolve(const OfAnyType<ConvolutionJob>& job);
/// `heads` is optional. It gets the summary of each head's change of state, taken while that is in the cache.
void scan(const OfAnyType<ScanJob>& job, Summary* heads);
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
