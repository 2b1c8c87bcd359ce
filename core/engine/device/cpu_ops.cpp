#include "core/engine/device/cpu_ops.h"

#include <cstdlib>
#include <cstring>

#include "core/engine/device/jobs.h"
#include "kernels/cpu/kernels.h"

namespace genscope::cpu {
namespace {

namespace tuned = kernels::cpu;

bool isHere(const Tensor& x) {
    static const bool usable = kernelsAreWanted() && !tuned::instructionSets().empty();
    return usable && !x.device().isCuda && x.rank() > 0 && x.count() > 0;
}

template <typename Job, typename Kernel, typename... More>
bool run(const std::optional<Job>& job, Kernel kernel, More... more) {
    if (job) kernel(*job, more...);
    return job.has_value();
}

std::optional<kernels::PairJob> pairOf(const Tensor& x, const Tensor& y = {}) {
    if (!isHere(x)) return std::nullopt;
    jobs::Reader read;
    return read.accept(jobs::pair(read, x, y));
}

bool convert(const Tensor& from, const Tensor& to) {
    if (run(pairOf(to, from), tuned::convert)) return true;
    return from.rank() == 2 && from.dtype() == DType::Float32 &&
           run(pairOf(to.transposed(0, 1), from), tuned::convertTransposed);
}

/// Calls `use` with the bytes of each vector along the last axis of two tensors of one shape and type.
template <typename Use>
void forVectors(const Tensor& a, const Tensor& b, char* inA, char* inB, int64_t axis, int64_t size, const Use& use) {
    if (axis == a.rank() - 1) return use(inA, inB, a.shape()[axis] * size);
    for (int64_t index = 0; index < a.shape()[axis]; ++index) {
        forVectors(a, b, inA + index * a.strides()[axis] * size, inB + index * b.strides()[axis] * size, axis + 1, size,
                   use);
    }
}

template <typename Use>
bool forVectors(const Tensor& a, const Tensor& b, const Use& use) {
    if (!isHere(a) || !isHere(b) || a.dtype() != b.dtype()) return false;
    if (a.isContiguous() && b.isContiguous()) {
        use(a.data<char>(), b.data<char>(), a.bytes());
        return true;
    }
    if (a.strides()[a.rank() - 1] != 1 || b.strides()[b.rank() - 1] != 1) return false;
    forVectors(a, b, a.data<char>(), b.data<char>(), 0, sizeOf(a.dtype()), use);
    return true;
}

}  // namespace

bool kernelsAreWanted() {
    const char* setting = std::getenv("GENSCOPE_KERNELS");
    return setting == nullptr || std::string_view(setting) != "off";
}

bool copy(const Tensor& from, const Tensor& to) {
    if (from.dtype() != to.dtype()) return isHere(from) && convert(from, to);
    return forVectors(from, to, [](char* source, char* target, int64_t bytes) { std::memmove(target, source, bytes); });
}

bool zero(const Tensor& x) {
    return forVectors(x, x, [](char* target, char*, int64_t bytes) { std::memset(target, 0, bytes); });
}

bool add(const Tensor& x, const Tensor& y, double scale) {
    return run(pairOf(x, y), tuned::combine, 1.0F, static_cast<float>(scale));
}

bool scale(const Tensor& x, double factor) {
    return run(pairOf(x), tuned::combine, static_cast<float>(factor), 0.0F);
}

bool activate(const Tensor& x, Activation activation) {
    return run(pairOf(x), tuned::activate, activation);
}

bool gate(const Tensor& x, const Tensor& gate, Activation activation) {
    return run(pairOf(x, gate), tuned::activate, activation);
}

bool lookUp(const Tensor& table, const Tensor& indices, const Tensor& out) {
    const auto rows = pairOf(table), target = pairOf(out);
    if (!rows || !target || !indices.isContiguous()) return false;
    for (int64_t index = 0; index < target->count; ++index)
        tuned::convert({{target->x[index]}, {rows->x[indices.data<int64_t>()[index]]}, 1, target->width});
    return true;
}

bool addToRows(const Tensor& x, const Tensor& indices, const Tensor& y, const Tensor& weights) {
    const auto pair = pairOf(x, y);
    if (!pair || !indices.isContiguous() || !weights.isContiguous() || weights.dtype() != DType::Float32) return false;
    for (int64_t row = 0; row < y.size(0); ++row) {
        tuned::combine({{pair->x[indices.data<int64_t>()[row]]}, {pair->y[row]}, 1, pair->width}, 1,
                       weights.data<float>()[row]);
    }
    return true;
}

bool linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    return isHere(x) &&
           jobs::withTypeOf(x, [&]<typename T>(T) { return run(jobs::linear<T>(x, matrix, out), tuned::linear); });
}

bool normalize(const Tensor& x, const Norm& norm, const Tensor& out) {
    jobs::Reader read;
    return isHere(x) && run(read.accept(jobs::norm(read, x, norm, out)), tuned::normalize);
}

bool rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation) {
    jobs::Reader read;
    return isHere(queries) && run(read.accept(jobs::rotation(read, queries, keys, positions, rotation)), tuned::rotate);
}

bool attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    jobs::Reader read;
    return isHere(queries) &&
           run(read.accept(jobs::attention(read, queries, {keys, values}, mask, heads, scale, out)), tuned::attend);
}

bool zeroPadding(const Tensor& x, const Mask& mask) {
    const auto job = pairOf(x);
    if (!job || mask.runs.dtype() != DType::Int64 || !mask.runs.isContiguous()) return false;
    const int64_t runs = mask.runs.size(2);
    for (int64_t vector = 0; vector < job->count; ++vector) {
        const int64_t* ends = mask.runs.data<int64_t>() + 2 * runs * (vector / mask.keys);
        bool seen = false;
        for (int64_t run = 0; run < runs; ++run)
            seen = seen || Range{ends[2 * run], ends[2 * run + 1]}.contains(vector % mask.keys);
        if (!seen) std::memset(job->x[vector].data, 0, job->width * sizeOf(x.dtype()));
    }
    return true;
}

bool convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    return isHere(x) && jobs::withTypeOf(x, [&]<typename T>(T) {
               return run(jobs::convolution<T>(x, convolution, windowBefore, windowAfter, out), tuned::convolve);
           });
}

bool scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    return scanAndSummarize(inputs, ssm, stateBefore, stateAfter, out, nullptr);
}

bool scanAndSummarize(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
                      const Tensor& out, kernels::Summary* heads) {
    return isHere(inputs.x) && jobs::withTypeOf(inputs.x, [&]<typename T>(T) {
               return run(jobs::scan<T>(inputs, ssm, stateBefore, stateAfter, out), tuned::scan, heads);
           });
}

}  // namespace genscope::cpu
