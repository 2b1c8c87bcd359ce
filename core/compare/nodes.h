#pragma once

#include "core/compare/operations.h"

namespace genscope {

/// The first node of the ggml graph `b` whose result the other run does not have. That run may be torch's.
std::optional<OperationCause> explainNodes(const OperationSlice& a, const OperationSlice& b, Tolerances tolerances);

}  // namespace genscope
