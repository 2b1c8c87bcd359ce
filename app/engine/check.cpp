#include "app/cli/check.h"

#include "app/cli/diff.h"
#include "app/engine/commands.h"
#include "core/base/log.h"
#include "core/check/checker.h"
#include "core/engine/generate/reference.h"
#include "core/engine/generate/restart.h"

namespace genscope::cli {
namespace {

/// The reference runs on one device, in the trace's own arithmetic where we have it.
LoadOptions referenceOptions(const TraceReader& trace) {
    const std::string& dtype = trace.model().dtype;
    return {.dtype = dtype == "bfloat16" || dtype == "float16" ? dtype : "float32"};
}

}  // namespace

int checkWithModel(const std::vector<std::string>& files, const TraceArguments& arguments, bool json) {
    RunJudge run = openToCheck(files, arguments);
    run.requireSteps();
    const TraceReader& longest =
        *std::ranges::max(run.members().all(), {}, [](const auto& each) { return each->steps().size(); });
    const std::string name = arguments.model.value_or("");
    std::shared_ptr<const LoadedModel> model;
    try {
        model = loadModel(name, referenceOptions(longest), {}, !longest.model().weightsHash.empty());
    } catch (const Unsupported& lack) {
        log::info(std::string(lack.what()) + ". transformers runs it instead");
        return checkInPython(files, arguments, json);
    }
    const auto precise = model->info.dtype != "float32" ? loadModel(name, {.dtype = "float32"}, {}, false) : nullptr;
    run.setReference([&](const TraceReader& trace) { return measureAgainstReference(trace, model, precise); });
    return printVerdict(run, arguments, json, model->info.path.empty() ? Path() : model->folder);
}

int replay(const TraceArguments& arguments, bool json) {
    const auto opened = openWithSteps(arguments);
    const TraceReader& trace = *opened;
    requireRepeatable(trace);
    const auto model = loadModel(arguments.model.value_or(trace.model().path), usableHere(trace.session().load));
    Explanation told{.diff = reproduce(trace, model)};
    told.notes = describeUncompared(told.diff);
    if (const auto& first = told.diff.first) {
        told.cause = causeOf("replay-mismatch", first->message);
        told.cause->step = told.cause->lastStep = first->step;
    }
    if (trace.mayLackSteps()) told.incomplete = {trace.path()};
    return printExplanation(told, "The trace reproduces", json);
}

}  // namespace genscope::cli
