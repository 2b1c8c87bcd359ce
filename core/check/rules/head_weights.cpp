#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeHeadWeights(const Evidence& seen) {
    const auto& head = seen.model.head;
    // Other matrices of that shape would blur the count.
    if (!head || seen.ledger.recent(0) != nullptr || head->inModel > 2 || head->inCheckpoint > 2) return {};
    if (head->equalsEmbedding && head->inModel == 1 && head->inCheckpoint == 2) {
        return Observation{
            .facts = "The LM head is tied to the embeddings, which overwrote the separate head in the checkpoint.",
            .fix = "Set tie_word_embeddings=False in the config.",
            .isWarning = true};
    }
    if (head->equalsEmbedding || head->inCheckpoint != 1) return {};
    return Observation{
        .facts = "The LM head is not tied to the embeddings, and the checkpoint has no separate head.",
        .cause = "The head's weights were never loaded, so they are probably random.",
        .fix = "Set tie_word_embeddings=True and call tie_weights(), unless you have trained the head since.",
        .isWarning = true};
}

}  // namespace

Rule headWeights() {
    return {.name = "head-weights",
            .holdsWhen = "the LM head is tied to the embeddings exactly when the checkpoint has no separate head",
            .view = RuleView::Placement,
            .check = judgeHeadWeights};
}

}  // namespace genscope::rules
