#pragma once

#include <span>

#include "core/trace/step_record.h"

namespace genscope {

/// How many of the likeliest tokens a step records.
inline constexpr int64_t kRecordedTop = 10;

/// With probabilities over all of `logits`. A NaN ranks first, as in `torch.argmax`, and a tie goes to the lower id.
TopK topOf(std::span<const float> logits, int64_t count = kRecordedTop);

/// As transformers' RepetitionPenaltyLogitsProcessor: the logit of each token among `seen` is divided by the penalty,
/// or multiplied if it is negative, once however often the token occurs.
std::vector<float> penalizeRepeats(std::span<const float> logits, std::span<const int64_t> seen, double penalty);

struct Choice {
    int64_t token = kNoToken;
    TopK processed;  // what was drawn from; empty for a greedy choice
};

/// Temperature, then top-k, then top-p, as in transformers. The draw depends on the seed, the row and the `ordinal` of
/// the token in its row alone, so a restarted run draws what the first one would have.
Choice chooseToken(std::span<const float> logits, const Sampling& sampling, int64_t row, int64_t ordinal);

}  // namespace genscope
