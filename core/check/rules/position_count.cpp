#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Cause likelyCause(const StepRecord& step, int64_t given) {
    const bool slotsAreRight = step.slots.empty() || std::ssize(step.slots) == step.fed;
    if (step.positionAxes() > 1 && slotsAreRight) {
        return {"The position ids have 3 axes, and were probably sliced on the second.",
                "Slice the last axis: positions[..., -fed:]."};
    }
    if (given < step.fed && !step.embeddings.empty()) {
        return {"The positions were probably counted from the token ids, which leaves out the embedding rows.",
                "Count them from the embeddings that are fed."};
    }
    if (given == step.past + step.fed)
        return {"The step was given every position of the sequence so far.", "Keep only those of the new tokens."};
    return {.fix = "Count the positions from the input that is fed, starting at the cache length."};
}

Outcome judgePositionCount(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const Shape& shape = step.positions.shape;
    if (shape.empty() && step.slots.empty()) {
        return seen.model.positions == "none" ? Outcome() : unchecked("the model's position ids could not be read");
    }
    const int64_t rows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
    const bool positionsFit = shape.empty() || (shape.back() == step.fed && (rows == 1 || rows == step.rows));
    if (positionsFit && (step.slots.empty() || std::ssize(step.slots) == step.fed)) return {};

    const int64_t given = positionsFit ? std::ssize(step.slots) : shape.back();
    const std::string got = positionsFit ? countOf(given, "cache position")
                                         : fmt::format("{} in a tensor of shape {}", given, formatShape(shape));
    const std::string expected = countOf(step.fed, "position");
    const std::string facts =
        fmt::format("Step {} expected {}{}, one for each token or embedding row fed, but got {}.", step.step, expected,
                    step.rows > 1 ? fmt::format(" in each of {} rows", step.rows) : "", got);
    const Mark mark{.slots = {{step.past, step.past + step.fed}}, .expected = expected, .seen = std::to_string(given)};
    return withCause(likelyCause(step, given), {.facts = facts, .marks = {mark}});
}

}  // namespace

Rule positionCount() {
    return {.name = "position-count",
            .holdsWhen = "there is one position id for each token or embedding row fed",
            .view = RuleView::Cache,
            .causes = {"input-continuity"},
            .check = judgePositionCount,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
