#include "core/engine/generate/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/cpu/kernels.h"

namespace genscope {
namespace {

float rankOf(float logit) {
    return std::isnan(logit) ? HUGE_VALF : logit;
}

/// A radix sort, as comparing a whole vocabulary would take as long as a small model's step.
void sortBestFirst(std::vector<int64_t>& ids, std::span<const float> logits) {
    const auto digitOf = [&](int64_t id, int shift) {
        // Adding zero makes -0 tie with 0.
        const auto bits = std::bit_cast<std::uint32_t>(rankOf(logits[id]) + 0.0F);
        return (bits >> 31 == 1 ? bits : bits ^ 0x7FFFFFFFU) >> shift & 0xFFU;
    };
    std::vector<int64_t> sorted(ids.size());
    for (int shift = 0; shift < 32; shift += 8) {
        std::array<size_t, 256> starts{};
        for (const int64_t id : ids) ++starts[digitOf(id, shift)];
        std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
        for (const int64_t id : ids) sorted[starts[digitOf(id, shift)]++] = id;
        ids.swap(sorted);
    }
}

std::vector<int64_t> bestIds(std::span<const float> logits, int64_t count) {
    constexpr int64_t kFew = 256;
    std::vector<int64_t> ids(count > kFew ? logits.size() : std::min<size_t>(count, logits.size()));
    std::iota(ids.begin(), ids.end(), 0);
    sortBestFirst(ids, logits);
    if (ids.empty()) return ids;
    float least = rankOf(logits[ids.back()]);
    for (int64_t id = std::ssize(ids); id < std::ssize(logits) && least < HUGE_VALF; ++id) {
        id += kernels::cpu::firstAbove(logits.subspan(id), least);
        if (id == std::ssize(logits)) break;
        ids.pop_back();
        const auto rank = [&](int64_t other) { return rankOf(logits[other]); };
        ids.insert(std::ranges::upper_bound(ids, rank(id), std::greater(), rank), id);
        least = rank(ids.back());
    }
    ids.resize(std::min(count, std::ssize(ids)));
    return ids;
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
    const double total = kernels::cpu::sumOfExponentials(logits, best);
    for (const int64_t id : top.ids) {
        top.logits.push_back(logits[id]);
        top.probabilities.push_back(static_cast<float>(std::exp(logits[id] - best) / total));
    }
    return top;
}

std::vector<float> penalizeRepeats(std::span<const float> logits, std::span<const int64_t> seen, double penalty) {
    const auto factor = static_cast<float>(penalty);
    std::vector<float> penalized(logits.begin(), logits.end());
    for (const int64_t id : seen) penalized[id] = logits[id] < 0 ? logits[id] * factor : logits[id] / factor;
    return penalized;
}

void ruleOut(std::span<float> logits, const TokenLimits& limits, const RowSoFar& row, std::span<const int64_t> eosIds) {
    const auto ban = [&](std::span<const int64_t> ids) {
        for (const int64_t id : ids) {
            if (Range{0, std::ssize(logits)}.contains(id)) logits[id] = -HUGE_VALF;
        }
    };
    const auto banIfBegun = [&](std::span<const int64_t> words) {
        const size_t begun = words.size() - 1;
        if (begun <= row.tokens.size() && std::ranges::equal(words.first(begun), row.tokens.last(begun)))
            ban(words.last(1));
    };
    const int64_t size = limits.noRepeatNgramSize.value_or(0);
    for (int64_t at = 0; size > 0 && size <= std::ssize(row.tokens) - at; ++at)
        banIfBegun(row.tokens.subspan(at, size));
    for (const std::vector<int64_t>& words : limits.badWordsIds) {
        const bool isEos = words.size() == 1 && std::ranges::count(eosIds, words[0]) > 0;
        if (!isEos && !words.empty() && (words.size() == 1 || words.size() <= row.tokens.size())) banIfBegun(words);
    }
    if (row.produced < limits.minNewTokens.value_or(0) || row.length < limits.minLength.value_or(0)) ban(eosIds);
    ban(limits.suppressTokens);
    if (row.produced == 0) ban(limits.beginSuppressTokens);
}

Choice chooseToken(std::span<const float> logits, const Sampling& sampling, int64_t row, int64_t ordinal) {
    const int64_t best = bestIds(logits, 1).front();
    if (isGreedy(sampling) || !std::isfinite(logits[best])) return {best};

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
    // The best token's weight is 1.
    while (sums.size() > 1 && sums.back() - sums[sums.size() - 2] < sampling.limits.minP.value_or(0)) sums.pop_back();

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
