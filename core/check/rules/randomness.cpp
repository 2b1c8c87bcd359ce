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
    const char* cause =
        dropout.training ? "The model is in training mode. Call model.eval() first, unless the noise is meant"
        : dropout.inKernel
            ? "The model is in eval mode, but an attention kernel applies any dropout_p that it is given. Pass 0 "
              "unless self.training"
            : "The model is in eval mode, but F.dropout is on unless it is told otherwise. Pass training=self.training";
    return Observation{
        .facts =
            fmt::format("Step {} applies dropout at a rate of {:.3g}{}, so the same input gives other logits "
                        "each time. {}.",
                        first, dropout.rate, dropout.layer ? fmt::format(" in layer {}", *dropout.layer) : "", cause),
        .layer = dropout.layer,
        .since = first,
        .isWarning = dropout.training};
}

}  // namespace

Rule randomness() {
    return {.name = "randomness",
            .holdsWhen = "no dropout is applied while generating",
            .view = RuleView::Inputs,
            .check = judgeRandomness,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
