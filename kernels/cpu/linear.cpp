#include "kernels/cpu/linear.h"

#include "kernels/cpu/threads.h"

namespace genscope::kernels::cpu {
namespace {

constexpr int64_t kFewestTiled = 12;
/// Vectors multiplied at once, which bounds the scratch memory.
constexpr int64_t kBatch = 512;

template <typename T>
AnyVectors anyFrom(Vectors<T> vectors, int64_t first) {
    constexpr Element kElement = std::is_same_v<T, float>      ? Element::Float32
                                 : std::is_same_v<T, BFloat16> ? Element::BFloat16
                                                               : Element::Float16;
    return {{vectors[first], kElement}, vectors.stride};
}

/// No weight is rounded for the sake of pairs.
bool canPair(const Product& job, bool isTiled) {
    if (!job.isPaired() || !multipliesPairs() || job.inputs % 2 != 0) return false;
    if (!isTiled) return job.element == Element::BFloat16 && !job.transposed;
    return job.element != Element::Float32 && job.element != Element::Float16;
}

void multiply(Product job, bool isTiled) {
    if (job.x.first.element != Element::Float32 && !canPair(job, isTiled)) {
        const AnyVectors widened{{scratch(Scratch::Inputs, job.count * job.inputs), Element::Float32}, job.inputs};
        convert({widened, job.x, job.count, job.inputs});
        job.x = widened;
    }
    isTiled ? multiplyTiled(job) : multiplyStreaming(job);
}

}  // namespace

void linear(const OfAnyType<LinearJob>& job) {
    const auto inBatches = [](const auto& typed) {
        for (int64_t first = 0; first < typed.count; first += kBatch) {
            multiply({anyFrom(typed.x, first), anyFrom(typed.out, first), std::min(kBatch, typed.count - first),
                      typed.inputs, typed.outputs, typed.weight, typed.element, typed.weightStride, typed.transposed,
                      typed.scale, typed.bias},
                     typed.count >= kFewestTiled);
        }
    };
    std::visit(inBatches, job);
}

}  // namespace genscope::kernels::cpu
