#include <fmt/format.h>

#include "app/cli/generated.h"
#include "app/cli/inputs.h"
#include "app/cli/run.h"
#include "app/cli/run_options.h"
#include "core/base/scratch.h"
#include "core/io/checkpoint.h"
#include "core/io/options.h"
#include "core/session/branching.h"
#include "core/session/debug_session.h"
#include "core/session/starting.h"
#include "core/session/verdict.h"
#include "core/target/chat.h"
#include "core/target/resume.h"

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

StartedModel startModelOf(const RunArguments& arguments, const Restart* restart) {
    const HostPointer& host = arguments.host;
    const std::string& name = arguments.load.model;
    if (arguments.python) {
        refuseFlags(arguments, {"--fault", "--from", "--branch", "--tp", "--tp-plan"},
                    "only genscope's own engine can do that, and with --python the model is run by transformers");
    }
    const LoadOptions load =
        arguments.load.over(restart != nullptr ? restart->trace.session().load : LoadOptions(), readPlanFile);
    // What can be refused without the model is refused before the wait for it.
    const std::string model =
        restart != nullptr && name.empty() ? modelToResume(*host, restart->trace.model(), nullptr) : name;
    const Path folder = (model.empty() && !arguments.python ? thisMachine() : host)->modelFolder(model);
    const Path settings = model.empty() ? folder : host->settingsOf(folder);
    Checkpoint::readConfig(settings);
    StartedModel started{
        .options = runOptionsFor(arguments, settings,
                                 restart != nullptr ? optionsAt(restart->trace, restart->step) : RunOptions())};
    started.target =
        arguments.python
            ? startPythonModel(host, *arguments.python, folder, load, arguments.trustsCode, {}, arguments.verifies)
        : restart != nullptr ? startToResume(host, restart->trace.path(), model, load, nullptr, {})
                             : startModel({model, load, false, "", arguments.trustsCode, arguments.verifies, host}, {});
    return started;
}

int runInTarget(const RunArguments& arguments, bool json) {
    if (!arguments.fault.empty()) faultNamed(arguments.fault);
    const EditSchedule edits(arguments.edits);
    requireWritableOutputs(arguments);
    const auto restart = arguments.python ? nullptr : openRestart(arguments);
    requireSoundInputs(arguments);
    const StartedModel started = startModelOf(arguments, restart.get());
    const std::shared_ptr<Target>& target = started.target;
    const bool goesOnWithChat = restart && isChat(arguments);
    Advance request{
        .inputs = readInputs(arguments, target->info().model,
                             goesOnWithChat ? historyOf(restart->trace, restart->step) : std::vector<Segment>()),
        .options = started.options,
        .tampering = {arguments.fault},
        .once = false,
        .laterEdits = edits,
        .mayRunAhead = !arguments.logits && arguments.tensors.empty()};
    requireFeedable(request.inputs, target->info());
    if (restart) {
        request.from = {restart->trace.branch(), restart->step};
        request.resumes = true;
        request = withBranch(std::move(request), restart->trace, false);
    }
    makeWayForTrace(arguments);
    const ScratchFolder scratch;
    const Path path = arguments.trace ? Path(*arguments.trace) : scratch.path() / "run.gstrace";
    DebugSession session(target, path, started.options, restart ? restart->trace.path() : Path());

    Generated generated(arguments, target->info().model.vocabulary);
    generated.takeSteps([&] {
        std::optional<TraceReader> trace;
        session.advance(request, {}, [&](Place place) {
            if (!trace) trace.emplace(path, place.branch);
            trace->refresh();
            const StepOutline& step = trace->steps().at(place.step);
            generated.add(step,
                          generated.keepsLogits() && step.choseAny() ? target->logits().values : std::vector<float>());
            generated.tensors().write(target, place);
            return !isInterrupted();
        });
        return false;
    });
    session.close();
    const auto whole = std::make_shared<TraceReader>(path, session.place().branch);
    return generated.finish(RunJudge({whole}, true).verdict(), [&](int64_t id) { return whole->piece(0, id); }, json);
}

}  // namespace genscope::cli
