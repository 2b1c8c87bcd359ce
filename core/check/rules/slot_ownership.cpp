#include <algorithm>

#include "core/check/misreads.h"

namespace genscope::rules {
namespace {

Outcome judgeSlotOwnership(const Evidence& seen) {
    Outcome outcome = misread(seen, Misread::Kind::NotStored);
    if (!outcome) outcome = misread(seen, Misread::Kind::Overwritten);
    const bool hasNoTables = seen.step.pool && seen.step.pool->keys.empty() &&
                             std::ranges::any_of(seen.model.layers, [](const LayerInfo& layer) {
                                 return !layer.mask.empty() && layer.mask != kRecurrent;
                             });
    return outcome || !(hasNoTables || seen.ledger.pool().hasUnseenKeys())
               ? outcome
               : unchecked("some reads of the pool could not be followed");
}

}  // namespace

Rule slotOwnership() {
    return {.name = "slot-ownership",
            .holdsWhen = "a key lands where its request will read it, and in no slot that another live request needs",
            .view = RuleView::Requests,
            .causes = {"input-continuity"},
            .check = judgeSlotOwnership};
}

}  // namespace genscope::rules
