#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeHeadWeights(const Evidence& seen) {
    const auto& head = seen.model.head;
    // Other matrices of that shape would blur the count.
    if (!head || seen.ledger.recent(0) != nullptr || head->inModel > 2 || head->inCheckpoint > 2) return {};
    if (head->equalsEmbedding && head->inModel == 1 && head->inCheckpoint == 2) {
        return Observation{.facts =
                               "The model's head is tied to its embeddings, but its checkpoint holds a head of its "
                               "own, which was overwritten. Set tie_word_embeddings=False in the configuration.",
                           .isWarning = true};
    }
    if (head->equalsEmbedding || head->inCheckpoint != 1) return {};
    return Observation{.facts =
                           "The model's head is not tied to its embeddings, and its checkpoint holds no head of "
                           "its own, so it was never loaded and is probably random. Call tie_weights(), with "
                           "tie_word_embeddings=True, unless it was trained since.",
                       .isWarning = true};
}

}  // namespace

Rule headWeights() {
    return {.name = "head-weights",
            .holdsWhen = "the head is tied just if the checkpoint has none of its own",
            .view = RuleView::Placement,
            .check = judgeHeadWeights};
}

}  // namespace genscope::rules
