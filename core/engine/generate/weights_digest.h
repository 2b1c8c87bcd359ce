#pragma once

#include "core/engine/model/architecture.h"
#include "core/io/checkpoint.h"

namespace genscope {

/// Tells a model from another of the same shape, by a sample of each weight's values. It is the same for any form of
/// the checkpoint: sharded or not, pickled, with or without a prefix on its names, or saved again in a wider type.
/// Traces hold it, so the formula must never change.
std::string digestOfWeights(const Checkpoint& checkpoint, const Architecture& architecture);

}  // namespace genscope
