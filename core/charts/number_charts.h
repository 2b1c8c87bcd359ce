#pragma once

#include "core/charts/chart.h"
#include "core/compare/diff.h"

namespace genscope {

/// A full tensor that was recomputed for the moment's step, or pinned to it.
Chart tensorChart(const Moment& moment, const PinnedTensor& tensor);

/// Layers × positions of one row: how far apart two traces are.
Chart differenceChart(const std::shared_ptr<const TraceDiff>& comparison, int64_t row);

}  // namespace genscope
