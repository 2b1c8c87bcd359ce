#include <algorithm>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeRandomness(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.dropout) return {};
    const FedSequence& sequence = seen.sequences()[0];
    const Dropout& dropout = *step.dropout;
    // Training applies it rightly. A hand-written loop shows that it generates only by what it feeds next.
    const bool feedsChoice = sequence.at(sequence.fed - 1).origin == Origin::Generated;
    if (dropout.training && sequence.asked == nullptr && !feedsChoice) return {};
    const StepRecord* before = seen.ledger.recent(0);
    const bool showsLate = sequence.asked == nullptr && feedsChoice && before != nullptr && before->dropout;
    const int64_t first = showsLate ? before->step : step.step;
    const Cause why =
        dropout.training
            ? Cause{"The model is in training mode.", "Call model.eval(), unless you use dropout on purpose."}
        : dropout.inKernel
            ? Cause{"The model is in eval mode, but an attention kernel applies any dropout_p that it is given.",
                    "Pass dropout_p=0 unless self.training is set."}
            : Cause{"The model is in eval mode, but F.dropout is on by default.", "Pass training=self.training."};
    const std::string facts = fmt::format(
        "Step {} applies dropout at a rate of {:.3g}{}, so the same input gives different logits each time.", first,
        dropout.rate, dropout.layer ? fmt::format(" in layer {}", *dropout.layer) : "");
    return withCause(why, {.facts = facts, .layer = dropout.layer, .since = first, .isWarning = dropout.training});
}

}  // namespace

Rule randomness() {
    return {.name = "randomness",
            .holdsWhen = "dropout is off during generation",
            .view = RuleView::Inputs,
            .check = judgeRandomness,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
