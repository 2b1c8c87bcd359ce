#include "core/generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace genscope {
namespace {

float rankOf(float logit) {
    return std::isnan(logit) ? HUGE_VALF : logit;
}

std::vector<int64_t> bestIds(std::span<const float> logits, int64_t count) {
    std::vector<int64_t> ids(logits.size());
    std::iota(ids.begin(), ids.end(), 0);
    const auto end = ids.begin() + std::min(count, std::ssize(ids));
    std::partial_sort(ids.begin(), end, ids.end(), [&](int64_t a, int64_t b) {
        return std::pair(rankOf(logits[a]), b) > std::pair(rankOf(logits[b]), a);
    });
    return {ids.begin(), end};
}

/// In [0, 1). The standard fixes what `seed_seq` and this engine give, and not what its distributions do.
double uniformDraw(int64_t seed, int64_t row, int64_t ordinal) {
    std::seed_seq key{seed, seed >> 32, row, ordinal};
    return std::ldexp(static_cast<double>(std::mt19937_64(key)() >> 11), -53);
}

}  // namespace

TopK topOf(std::span<const float> logits, int64_t count) {
    TopK top{bestIds(logits, count)};
    const float best = logits[top.ids.front()];
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - best);
    for (const int64_t id : top.ids) {
        top.logits.push_back(logits[id]);
        top.probabilities.push_back(static_cast<float>(std::exp(logits[id] - best) / total));
    }
    return top;
}

Choice chooseToken(std::span<const float> logits, const Sampling& sampling, int64_t row, int64_t ordinal) {
    const int64_t best = std::ranges::max_element(logits, {}, rankOf) - logits.begin();
    if (sampling.isGreedy() || !std::isfinite(logits[best])) return {best};

    // Tokens that tie with the k-th stay in.
    const float least = sampling.topK > 0 ? logits[bestIds(logits, *sampling.topK).back()] : -HUGE_VALF;
    std::vector<int64_t> ids =
        bestIds(logits, std::ranges::count_if(logits, [&](float logit) { return logit >= least; }));
    const double temperature = sampling.temperature.value_or(1);
    std::vector<double> sums;  // cumulative weights
    for (const int64_t id : ids) {
        sums.push_back((sums.empty() ? 0 : sums.back()) + std::exp((logits[id] - logits[best]) / temperature));
    }
    const auto lastKept = std::ranges::lower_bound(sums, sampling.topP.value_or(1) * sums.back());
    sums.erase(lastKept + 1, sums.end());

    const auto drawn = std::ranges::upper_bound(sums, uniformDraw(sampling.seed, row, ordinal) * sums.back());
    Choice choice{ids[std::min(drawn, sums.end() - 1) - sums.begin()]};
    for (int64_t rank = 0; rank < std::min(kRecordedTop, std::ssize(sums)); ++rank) {
        choice.processed.ids.push_back(ids[rank]);
        choice.processed.logits.push_back(static_cast<float>(logits[ids[rank]] / temperature));
        choice.processed.probabilities.push_back(
            static_cast<float>((sums[rank] - (rank > 0 ? sums[rank - 1] : 0)) / sums.back()));
    }
    return choice;
}

}  // namespace genscope
