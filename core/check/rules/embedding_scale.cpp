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
        if (!(usual > 0)) return unchecked("the length of the model's own embeddings is not known");
        if (isUsualScale(fed.norm / usual)) continue;
        return Observation{
            .facts = fmt::format("Step {} fed {}{} with length {:.3g}, where the model's own embeddings have about "
                                 "{:.3g}. It may be scaled twice or not at all (Gemma multiplies by √width), or be "
                                 "another layer's output. Rescale it, unless it was trained that way.",
                                 step.step, entry.describe(), seen.ofRow(fed.row), fed.norm, usual),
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
            .holdsWhen = "injected rows are about as long as the model's own embeddings",
            .view = RuleView::Cache,
            .check = judgeEmbeddingScale};
}

}  // namespace genscope::rules
