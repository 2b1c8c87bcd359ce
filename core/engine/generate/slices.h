#pragma once

#include "core/engine/generate/tampering.h"

namespace genscope {

/// A slice's activations are all that a long step holds at once. It is as many vectors as the CPU's linear kernel takes
/// in one go, so slicing costs no speed.
inline constexpr int64_t kSliceLength = 512;

/// Runs an untampered step as several passes of at most `sliceLength` positions, so that its memory does not grow with
/// its length. The logits, the record and the cache come out as from one pass; `probe` sees the last slice.
/// If it throws, the record is as it was, and the cache must be rolled back.
std::vector<float> forwardInSlices(const PendingStep& pending, int64_t sliceLength, Workspace& workspace,
                                   StepRecord& record, const PassObserver& probe, const Progress& progress);

}  // namespace genscope
