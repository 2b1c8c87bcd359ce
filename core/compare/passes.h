#pragma once

#include "core/compare/operations.h"

/// Compares a pass of the program's model with a witness's, from its layers down to an operation.
namespace genscope {

struct PassDifference {
    Stage stage;
    WrongStage wrong;
    std::optional<WeightDifference> weight;   // that is not the witness's, and may be behind it
    std::optional<OperationCause> operation;  // in which the witness is the first run
};

/// Nothing if they agree. `rounding` is what was measured for the program's model, if the passes differ in their
/// dtypes.
std::optional<PassDifference> comparePasses(const PassPair& passes, const ModelInfo& model,
                                            std::span<const Rounding> rounding);

/// Whether the two have any layer's output or logits to compare.
bool areComparable(const PassPair& passes);

}  // namespace genscope
