#include <fmt/format.h>

#include "app/cli/generated.h"
#include "app/cli/inputs.h"
#include "app/cli/run.h"
#include "app/cli/run_options.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/io/checkpoint.h"
#include "core/io/model_folder.h"
#include "core/session/debug_session.h"
#include "core/session/verdict.h"
#include "core/target/python_target.h"

namespace genscope::cli {
namespace {

/// The target would refuse these too, but only once it has replaced an older trace.
void requireFeedable(std::span<const Segment> inputs, const TargetInfo& target) {
    const ModelInfo& model = target.model;
    for (const Segment& segment : inputs) {
        if (segment.kind == Segment::Kind::Text && segment.ids.empty() && !target.hasTokenizer)
            throw InputError(model.path, "it has no tokenizer that transformers can load; give it ids or embeddings");
        for (const int64_t id : segment.ids) {
            if (Range{0, model.vocabulary}.contains(id)) continue;
            throw InputError(fmt::format("token id {}", id),
                             fmt::format("out of range: {} has {} tokens", model.name, model.vocabulary));
        }
    }
}

}  // namespace

int runInPython(const RunArguments& arguments, bool json) {
    refuseFlags(arguments, {"--fault", "--from", "--branch", "--tp", "--tp-plan"},
                "only genscope's own engine can do that, and with --python the model is run by transformers");
    const EditSchedule edits(arguments.edits);
    requireWritableOutputs(arguments);
    requireSoundInputs(arguments);
    const LoadArguments& load = arguments.load;
    const Path folder = std::filesystem::absolute(load.model.empty() ? demoModelFolder() : findModelFolder(load.model))
                            .lexically_normal();
    // What can be refused without the model is refused before the wait for Python.
    Checkpoint::readConfig(folder);
    const RunOptions options = runOptionsFor(arguments, folder);

    const ScratchFolder scratch;
    const Path path = arguments.trace ? Path(*arguments.trace) : scratch.path() / "run.gstrace";
    const auto target =
        startPythonModel(arguments.python.value_or(""), folder,
                         {.dtype = load.dtype.value_or(""), .devices = splitList(load.devices.value_or(""))},
                         arguments.trustsCode, {}, arguments.verifies);
    const std::vector<Segment> inputs = readInputs(arguments, target->info().model);
    requireFeedable(inputs, target->info());
    makeWayForTrace(arguments);
    DebugSession session(target, path, options);

    Generated generated(arguments, target->info().model.vocabulary);
    generated.takeSteps([&] {
        std::optional<TraceReader> trace;
        session.advance(
            {.inputs = inputs, .options = options, .once = false, .laterEdits = edits}, {}, [&](Place place) {
                if (!trace) trace.emplace(path);
                trace->refresh();
                const StepOutline& step = trace->steps().at(place.step);
                generated.add(
                    step, generated.keepsLogits() && step.choseAny() ? target->logits().values : std::vector<float>());
                generated.tensors().write(target, place);
                return !isInterrupted();
            });
        return false;
    });
    session.close();
    const auto whole = std::make_shared<TraceReader>(path);
    return generated.finish(RunJudge({whole}).verdict(), [&](int64_t id) { return whole->piece(0, id); }, json);
}

}  // namespace genscope::cli
