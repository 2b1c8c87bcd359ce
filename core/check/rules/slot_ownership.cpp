#include "core/check/misreads.h"

namespace genscope::rules {
namespace {

Outcome judgeSlotOwnership(const Evidence& seen) {
    Outcome outcome = misread(seen, Misread::Kind::NotStored);
    return outcome ? outcome : misread(seen, Misread::Kind::Overwritten);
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
