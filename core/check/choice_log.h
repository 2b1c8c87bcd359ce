#pragma once

#include "core/check/beams.h"

namespace genscope {

/// One sample of `torch.multinomial`.
struct Sample {
    int64_t index = 0;
    int64_t likeliest = 0;
    float peak = 0;
    int64_t width = 0;
};

/// A token that a hand-written loop fed, beside the logits that it had got for that position.
struct Taken {
    int64_t step = 0;  // that gave the logits
    int64_t token = kNoToken;
    TopK top;
    int64_t leastLikely = kNoToken;
    std::optional<Sample> draw;
    bool sharesDraw = false;  // the batch had one for all its rows
    // If the step gave logits for several positions, the likeliest tokens after the first and the last but one.
    int64_t bestAtFirst = kNoToken;
    int64_t bestBeforeLast = kNoToken;

    bool isAmongTop() const;
    bool wasDrawn() const { return draw && draw->index == token; }
};

/// The latest choices of one model's loop, for each row of its batch, since the loop last began.
class ChoiceLog {
public:
    /// While the ledger describes that step.
    void add(const StepRecord& step, const ModelInfo& model, const Ledger& ledger);

    const std::vector<std::vector<Taken>>& rows() const { return rows_; }
    /// Whether a lone row has gone on from an EOS. In a batch, that only keeps it in step with the others.
    bool isPastEos() const { return hasEnded_.size() == 1 && hasEnded_[0]; }

    const BeamTracker& beams() const { return beams_; }

private:
    BeamTracker beams_;
    std::vector<std::vector<Taken>> rows_;
    std::vector<bool> hasEnded_;
};

}  // namespace genscope
