#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome judgeEmbeddingScale(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const double usual = seen.model.embeddingNorm;
    for (const FedEmbedding& fed : step.embeddings) {
        const Entry& entry = seen.fed(fed.row, fed.index);
        if (fed.computed || !entry.isContent() || entry.id != kNoToken || !std::isfinite(fed.norm)) continue;
        if (!(usual > 0)) return unchecked("the norm of the model's own embeddings is not known");
        if (isUsualScale(fed.norm / usual)) continue;
        return Observation{
            .facts = fmt::format(
                "Step {} fed {}{} with a norm of {:.3g}, but the model's own embeddings have a norm of about {:.3g}.",
                step.step, entry.describe(), seen.ofRow(fed.row), fed.norm, usual),
            .fix = "Rescale the row, unless it was trained that way. Gemma's √width scaling must be applied once.",
            .row = fed.row,
            .marks = {{.row = fed.row,
                       .slot = step.past + fed.index,
                       .expected = fmt::format("length {:.3g}", usual),
                       .seen = fmt::format("{:.3g}", fed.norm)}},
            .isWarning = true};
    }
    return {};
}

}  // namespace

Rule embeddingScale() {
    return {.name = "embedding-scale",
            .holdsWhen = "injected embeddings have about the same norm as the model's own",
            .view = RuleView::Cache,
            .check = judgeEmbeddingScale};
}

}  // namespace genscope::rules
