#pragma once

#include "core/base/progress.h"
#include "core/engine/model/architecture.h"
#include "core/io/checkpoint.h"

namespace genscope {

/// These tell a model from another of the same shape. Each is the same for any form of the checkpoint: sharded or not,
/// pickled, with or without a prefix on its names, or saved again in a wider type. Traces hold them, so the formulas
/// must never change.

/// Of every value of every weight.
std::string hashOfWeights(const Checkpoint& checkpoint, const Architecture& architecture, const Progress& progress);

/// Of a sample of each weight's values, which is all that the traces of genscope 0.1 have.
std::string digestOfWeights(const Checkpoint& checkpoint, const Architecture& architecture);

}  // namespace genscope
