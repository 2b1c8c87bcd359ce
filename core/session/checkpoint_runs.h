#pragma once

#include "core/compare/explanation.h"
#include "core/target/target.h"

/// Runs checkpoints on the same tokens, so that every position can be compared.
namespace genscope {

using TokenRows = std::vector<std::vector<int64_t>>;

/// A text that tries a tokenizer, and a user's turn, each as a row of its own.
Segment builtInText();
Segment builtInTurn();

/// The same inputs as the model's tokenizer has them, cut to its context.
std::vector<Segment> tokenised(const std::shared_ptr<Target>& target, const std::vector<Segment>& inputs,
                               const Path& trace, const Progress& progress);
/// The ids of each row.
TokenRows idsOf(std::span<const Segment> inputs);

struct CheckpointRun {
    TokenRows chosen;                        // by step
    std::vector<std::vector<float>> logits;  // by step and row
};

/// It decodes greedily, or else takes the tokens of `leader`.
CheckpointRun runCheckpoint(const std::shared_ptr<Target>& target, const std::vector<Segment>& inputs,
                            const Path& trace, const CheckpointRun* leader, const Progress& progress);

/// Nothing if they have no logits in common.
std::optional<Drift> driftBetween(const CheckpointRun& a, const CheckpointRun& b);

}  // namespace genscope
