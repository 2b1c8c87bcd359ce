#pragma once

#include <span>

#include "core/trace/records.h"

namespace genscope {

/// How many of the likeliest tokens a step records.
inline constexpr int64_t kRecordedTop = 10;

/// With probabilities over all of `logits`. A NaN ranks first, as in `torch.argmax`, and a tie goes to the lower id.
TopK topOf(std::span<const float> logits, int64_t count = kRecordedTop);

/// As transformers' RepetitionPenaltyLogitsProcessor: the logit of each token among `seen` is divided by the penalty,
/// or multiplied if it is negative, once however often the token occurs.
std::vector<float> penalizeRepeats(std::span<const float> logits, std::span<const int64_t> seen, double penalty);

/// What a row holds when its next token is chosen.
struct RowSoFar {
    std::span<const int64_t> tokens;
    int64_t length = 0;    // with its embedding rows and its padding
    int64_t produced = 0;  // since its last input
};

/// Sets the logits of the tokens that the limits rule out to minus infinity.
void ruleOut(std::span<float> logits, const TokenLimits& limits, const RowSoFar& row, std::span<const int64_t> eosIds);

struct Choice {
    int64_t token = kNoToken;
    TopK processed;  // what was drawn from; empty for a greedy choice
};

/// Temperature, then top-k, top-p and min-p, as in transformers. The draw depends on the seed, the row and the
/// `ordinal` of the token in its row alone, so a restarted run draws what the first one would have.
Choice chooseToken(std::span<const float> logits, const Sampling& sampling, int64_t row, int64_t ordinal);

}  // namespace genscope
