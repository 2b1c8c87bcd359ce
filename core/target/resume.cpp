#include "core/target/resume.h"

#include <fmt/format.h>

namespace genscope {

int64_t restartStep(const TraceReader& trace, std::optional<int64_t> asked) {
    const auto& steps = trace.steps();
    if (steps.empty()) throw InputError(trace.path(), "the trace has no step to continue from");
    if (asked && !Range{0, std::ssize(steps)}.contains(*asked)) {
        throw InputError(trace.path(), fmt::format("there is no step {}; the last is {}", *asked, steps.size() - 1));
    }
    int64_t step = asked.value_or(std::ssize(steps) - 1);
    while (!asked && step >= 0 && steps[step].failed) --step;
    return step;
}

RunOptions optionsAt(const TraceReader& trace, int64_t step) {
    RunOptions options = trace.session().run;
    if (step < 0) return options;
    const auto record = trace.record(step);
    if (record->choseAny()) options.sampling = record->sampling.value_or(Sampling{.seed = options.sampling.seed});
    return options;
}

void requireSameShape(const TraceReader& trace, const ModelInfo& given) {
    const auto describe = [](const ModelInfo& model) {
        return fmt::format("{} layers of width {}, {} tokens", model.layers.size(), model.width, model.vocabulary);
    };
    const ModelInfo& traced = trace.model();
    // A recording names the family of the whole model or of its text part, as the program had it.
    if (describe(traced) == describe(given) && (traced.family == given.family || !trace.session().holdsSequence))
        return;
    throw InputError(trace.path(),
                     fmt::format("it was made with {} ({}, {}), not with {} ({}, {})", traced.name, traced.family,
                                 describe(traced), given.name, given.family, describe(given)));
}

bool hasOtherWeights(const TraceReader& trace, const ModelInfo& given) {
    const auto differs = [&](const std::string ModelInfo::* field) {
        const std::string& traced = trace.model().*field;
        return !traced.empty() && !(given.*field).empty() && traced != given.*field;
    };
    return differs(&ModelInfo::weightsHash) || differs(&ModelInfo::weightsDigest);
}

void requireSameModel(const TraceReader& trace, const ModelInfo& given) {
    requireSameShape(trace, given);
    if (!hasOtherWeights(trace, given)) return;
    throw InputError(trace.path(),
                     fmt::format("it was made with different weights than {} has now, though their shapes match. Give "
                                 "the checkpoint that made it; `replay --model` shows where the two diverge",
                                 given.path.empty() ? given.name : given.path));
}

void requireRepeatable(const TraceReader& trace) {
    if (trace.session().redacted) throw InputError(trace.path(), "the trace is redacted, so it cannot be run again");
    if (trace.session().holdsSequence) return;
    throw InputError(trace.path(), "it is a recording of another program, whose loop genscope cannot run");
}

}  // namespace genscope
