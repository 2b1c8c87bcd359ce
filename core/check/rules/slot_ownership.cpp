#include <set>

#include "core/check/misreads.h"

namespace genscope::rules {
namespace {

/// Whether the step lacks the block tables of a layer that has keys.
bool lacksTables(const Evidence& seen) {
    if (!seen.step.pool) return false;
    std::set<int64_t> listed;
    for (const PagedKeys& keys : seen.step.pool->keys) listed.insert(keys.layers.begin(), keys.layers.end());
    for (int64_t index = 0; const LayerInfo& layer : seen.model.layers) {
        if (!listed.contains(index++) && !layer.mask.empty() && layer.mask != kRecurrent) return true;
    }
    return false;
}

Outcome judgeSlotOwnership(const Evidence& seen) {
    Outcome outcome = misread(seen, Misread::Kind::NotStored);
    if (!outcome) outcome = misread(seen, Misread::Kind::Overwritten);
    return outcome || !(lacksTables(seen) || seen.ledger.pool().hasUnseenKeys())
               ? outcome
               : unchecked("some reads of the paged KV cache could not be traced");
}

}  // namespace

Rule slotOwnership() {
    return {.name = "slot-ownership",
            .holdsWhen = "each key is written where its request reads it, never to a slot that another request needs",
            .view = RuleView::Requests,
            .causes = {"input-continuity"},
            .check = judgeSlotOwnership};
}

}  // namespace genscope::rules
