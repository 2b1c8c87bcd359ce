#include "core/engine/generate/attention_weights.h"

#include <cmath>
#include <numeric>

namespace genscope {

void weighKeys(std::span<const float> query, std::span<const float> keys, const Runs& seen, double scale,
               std::span<float> weights) {
    const auto forSeen = [&](const auto& visit) {
        for (const Range run : seen) {
            for (int64_t key = run.begin; key < run.end; ++key) visit(weights[key], key);
        }
    };
    float best = -HUGE_VALF;
    float total = 0;
    forSeen([&](float& weight, int64_t key) {
        const float product = std::transform_reduce(query.begin(), query.end(), &keys[key * query.size()], 0.0F);
        weight = static_cast<float>(scale * product);
        best = std::max(best, weight);
    });
    forSeen([&](float& weight, int64_t) { total += weight = std::exp(weight - best); });
    forSeen([&](float& weight, int64_t) { weight /= total; });
}

}  // namespace genscope
