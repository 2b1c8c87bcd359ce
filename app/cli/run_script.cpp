#include <array>

#include <sys/prctl.h>

#include "app/cli/output.h"
#include "app/cli/run.h"
#include "app/cli/tensor_files.h"
#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/session/program_run.h"
#include "core/session/verdict.h"

namespace genscope::cli {
namespace {

void requireFlagsOfScript(const RunArguments& arguments) {
    constexpr std::array kOfScripts{"--python", "--ssh",       "--edit",     "--tensor",      "--trace", "--force",
                                    "--verify", "--no-verify", "--compiled", "--no-compiled", "--json"};
    for (const std::string& flag : arguments.flags) {
        if (std::ranges::count(kOfScripts, flag) > 0) continue;
        throw InputError(flag,
                         "it applies to a model, not to a script. If it is the script's own option, put it after --");
    }
}

void printOutcome(const RunJudge& run, const Verdict& verdict, std::optional<int> status, bool json) {
    const TraceReader& trace = *run.members().first();
    const Rows rows = chosenByRow(trace.steps().all());
    const PieceOf pieceOf = [&](int64_t id) { return trace.piece(0, id); };
    if (json) {
        Json object = verdictAsJson(verdict);
        object.update(
            {{"rows", rowsAsJson(rows, pieceOf)}, {"branch", trace.branch()}, {"script_status", orNull(status)}});
        return printJson(object);
    }
    // The program has printed its own text, if it wanted to.
    if (trace.branch() != 0) {
        printLine("The text of " + describeBranch(trace.branches().back()));
        printRows(rows, pieceOf);
    }
    printJudgement(verdict, run.stepCount());
}

}  // namespace

Script scriptOf(const RunArguments& arguments) {
    requireFlagsOfScript(arguments);
    return {.file = arguments.load.model,
            .python = arguments.python.value_or(""),
            .arguments = arguments.scriptArguments,
            .verifies = arguments.verifies,
            .compiles = arguments.compiles.value_or(true),
            .host = arguments.host};
}

int runScript(const RunArguments& arguments, bool json) {
    const Script script = scriptOf(arguments);
    const EditSchedule edits(arguments.edits);
    if (!edits.empty() && edits.firstStep() < 0) throw InputError("--edit", "steps are counted from 0");
    requireWritableOutputs(arguments);
    const ScratchFolder scratch;
    // The script may change its folder.
    const Path path = arguments.trace ? std::filesystem::absolute(*arguments.trace) : scratch.path() / "run.gstrace";
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    auto target = startProgram(script, {}, json);
    // Ctrl-C reaches the script too, which ends as it would without genscope.
    stopOnInterrupt();
    makeWayForTrace(arguments);
    TensorFiles tensors(arguments);
    target->keep(tensors.paths(), false);
    // A tensor that cannot be had must not cut the script short.
    std::exception_ptr failure;
    const auto writeTensors = [&](const DebugSession& session) {
        const Place place = session.place();
        const bool isReplaced = place.branch == 0 && !edits.empty() && place.step >= edits.firstStep();
        try {
            if (!isReplaced) tensors.write(session.target(), place);
        } catch (const InputError&) {
            failure = failure ? failure : std::current_exception();
        }
    };
    const ProgramRun ran = runProgram(std::move(target), script.file, path, edits, isInterrupted,
                                      arguments.tensors.empty() ? AfterStep() : writeTensors);
    if (!ran.hasTrace && isInterrupted()) return kInterrupted;
    if (!ran.hasTrace)
        throw InputError(script.file, "it " + ran.describeEnding() + ", and called no model that genscope could find");
    if (ran.steps == 0 && !edits.empty())
        throw InputError(script.file, "only its child processes called a model, so no edit can be run");
    if (ran.status.value_or(0) != 0) log::warn("the script " + ran.describeEnding());
    RunJudge run({std::make_shared<TraceReader>(path, ran.branch)});
    const Verdict verdict = run.verdict();
    printOutcome(run, verdict, ran.status, json);
    if (isInterrupted()) return kInterrupted;
    if (failure) std::rethrow_exception(failure);
    tensors.requireAllWritten();
    return ran.status != 0 ? kFoundProblem : exitStatusOf(verdict);
}

}  // namespace genscope::cli
