#include "app/cli/run.h"

#include "app/cli/generated.h"
#include "app/cli/inputs.h"
#include "app/cli/run_options.h"
#include "app/engine/commands.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/engine/generate/restart.h"
#include "core/engine/generate/segments.h"
#include "core/engine/generate/step_capture.h"
#include "core/engine/model/placement.h"
#include "core/session/opening.h"
#include "core/target/chat.h"

namespace genscope::cli {
namespace {

std::vector<Segment> readSegments(const RunArguments& arguments, const LoadedModel& model, const Restart* restart) {
    const bool goesOnWithChat = restart != nullptr && isChat(arguments);
    std::vector<Segment> segments = readInputs(
        arguments, model.info, goesOnWithChat ? historyOf(restart->trace, restart->step) : std::vector<Segment>());
    // Checked now, before a restart replaces an older trace.
    for (Segment trial : segments) {
        trial.row = 0;
        prepareSegments({&trial, 1}, model, {});
    }
    return segments;
}

Verdict verdictOf(Session& session, const Checker& checker) {
    const Progress untilInterrupted = [](double) {
        if (isInterrupted()) throw Cancelled();
    };
    try {
        const std::vector<ReferenceGap> gaps = session.verify(untilInterrupted);
        return gaps.empty() ? checker.verdict() : checker.verdict(session.trace(), gaps);
    } catch (const Cancelled&) {
        return checker.verdict();
    } catch (const std::exception& error) {
        // What was generated is still handed over.
        Verdict verdict = checker.verdict();
        markIncomplete(verdict, std::string("the reference could not be run: ") + error.what());
        return verdict;
    }
}

}  // namespace

int run(const RunArguments& arguments, bool json) {
    if (!arguments.fault.empty()) faultNamed(arguments.fault);
    const EditSchedule edits(arguments.edits);
    requireWritableOutputs(arguments);
    const auto restart = openRestart(arguments);
    requireSoundInputs(arguments);
    const bool usesTracedModel = restart && arguments.load.model.empty();
    const auto model =
        loadModel(usesTracedModel ? restart->trace.model().path : arguments.load.model,
                  arguments.load.over(restart ? usableHere(restart->trace.session().load) : LoadOptions(), readPlan),
                  {}, restart || arguments.trace);
    const RunOptions options =
        runOptionsFor(arguments, model->folder, restart ? optionsAt(restart->trace, restart->step) : RunOptions());
    std::vector<Segment> segments = readSegments(arguments, *model, restart.get());
    if (restart) requireSameModel(restart->trace, model->info);
    makeWayForTrace(arguments);
    // The reference reads the run from its trace.
    std::optional<ScratchFolder> scratch;
    std::optional<Path> trace = arguments.trace;
    if (!trace && arguments.verifies != false) trace = scratch.emplace().path() / "run.gstrace";
    Session session(model, options, trace);
    if (arguments.verifies != false) session.setReference(!arguments.verifies);
    Checker checker;
    if (restart) {
        replayInto(session, restart->trace, restart->step);
        checker.catchUp(restart->trace, restart->step + 1);
    }
    session.loop().append(std::move(segments));

    Generated generated(arguments, model->info.vocabulary);
    Tampering tampering =
        restart && restart->step >= 0 ? Tampering::of(*restart->trace.record(restart->step)) : Tampering();
    tampering.fault = arguments.fault;
    generated.takeSteps([&] {
        if (session.loop().finished()) return false;
        const int64_t next = session.place().step + 1;
        tampering.dropFinished();
        std::ranges::copy(edits.at(next), std::back_inserter(tampering.edits));
        const std::vector<std::string> wanted = generated.tensors().paths(next);
        StepCapture capture(model, wanted, 0);
        StepResult result = session.step(tampering, {}, "", wanted.empty() ? PassObserver() : capture.observer());
        generated.add(result.record, result.logits);
        const auto record = std::make_shared<StepRecord>(std::move(result.record));
        checker.add(record, model->info, session.lastSegments(), session.lastRequests());
        if (!wanted.empty()) capture.finish(*record);
        generated.tensors().write(next, [&](const std::string& path) {
            const StepItem& item = capture.item(path);
            return OpenTensor(item, capture.values(path).value().read(wholeWindow(item.shape)));
        });
        return !record->failed;
    });
    const PieceOf pieceOf = [&](int64_t id) { return model->tokenizer ? model->tokenizer->piece(id) : std::nullopt; };
    return generated.finish(generated.hasEnded() ? verdictOf(session, checker) : checker.verdict(), pieceOf, json);
}

}  // namespace genscope::cli
