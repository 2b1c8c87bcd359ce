#pragma once

#include "core/charts/chart.h"

namespace genscope {

/// A full tensor that was recomputed for the moment's step, or pinned to it.
Chart tensorChart(const Moment& moment, const PinnedTensor& tensor);

}  // namespace genscope
