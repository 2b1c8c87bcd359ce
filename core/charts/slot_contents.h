#pragma once

#include "core/charts/moment.h"

/// Which token each slot of the selected row's sequence holds, as the steps that fed them say.
namespace genscope {

/// A word for each slot: its token, "pad", "E0" for an embedding row, or nothing if the trace does not say.
std::vector<std::string> tokensInSlots(const Moment& moment, Range slots);

/// `"fox" (prompt)`, as it stood at that step, which must not be after the trace's last. Empty if it is not known.
std::string describeSlot(const Moment& moment, int64_t step, int64_t slot);

}  // namespace genscope
