#include <array>
#include <charconv>
#include <chrono>
#include <thread>

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "app/cli/output.h"
#include "app/cli/run.h"
#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/session/verdict.h"
#include "core/target/python_target.h"

namespace genscope::cli {
namespace {

void requireFlagsOfScript(const RunArguments& arguments) {
    constexpr std::array kOfScripts{"--python",    "--edit",     "--trace",       "--force", "--verify",
                                    "--no-verify", "--compiled", "--no-compiled", "--json"};
    for (const std::string& flag : arguments.flags) {
        if (std::ranges::count(kOfScripts, flag) > 0) continue;
        throw InputError(flag, "it is for a model, and not for a script. If it is the script's own, put it after --");
    }
}

template <typename Number>
std::optional<Number> settingOf(const Request& request, const std::string& name) {
    const std::string text = settingOf(request, name);
    Number value{};
    const bool isNumber = std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
    return isNumber ? std::optional(value) : std::nullopt;
}

/// That of the call which the step served, so that a branch differs from the program by its edits.
Sampling samplingAt(const TraceReader& trace, int64_t step) {
    const auto record = trace.record(step);
    const auto id = record->sequences.empty() ? std::nullopt : record->sequences.front().request;
    const std::optional<Request> request = id ? trace.request(*id) : std::nullopt;
    if (!request) return {};
    Sampling sampling{.repetitionPenalty = settingOf<double>(*request, "repetition_penalty")};
    if (settingOf(*request, "do_sample") != "True") return sampling;
    sampling.temperature = settingOf<double>(*request, "temperature").value_or(1);
    sampling.topK = settingOf<int64_t>(*request, "top_k");
    sampling.topP = settingOf<double>(*request, "top_p");
    return sampling;
}

/// Gives the script's exit status, or nothing if its process died, as with a crash or `os._exit`.
std::optional<int> runToEnd(Target& target) try {
    target.prepare({}, {}, {}, {});
    Stepped stepped;
    while (stepped.end != Stepped::End::Exit) stepped = target.step({}, "", {});
    return stepped.status;
} catch (const std::runtime_error& error) {
    if (target.isAlive()) throw;
    log::warn(error.what());
    return std::nullopt;
}

/// From the first edited step, as far as the program went. Gives the branch's number.
int64_t runBranch(Target& target, const Path& path, int64_t steps, const Edits& edits) {
    if (edits.lastStep() >= steps) {
        throw InputError("--edit",
                         fmt::format("there is no step {}; the script's last is {}", edits.lastStep(), steps - 1));
    }
    const int64_t first = edits.firstStep();
    const RunOptions options{
        .maxNewTokens = steps - first, .ignoreEos = true, .sampling = samplingAt(TraceReader(path), first)};
    Stepped stepped{{0, first - 1}};
    target.prepare(stepped.place, options, {}, {});
    while (stepped.place.step + 1 < steps && stepped.end != Stepped::End::Failed && !isInterrupted()) {
        const int64_t step = stepped.place.step + 1;
        stepped = target.step({.edits = edits.at(step)}, step == first ? edits.at(step).front() : "", {});
    }
    return stepped.place.branch;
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

/// For the processes that the script has left running, which are this one's children now: for as long as one of
/// them writes a trace, and otherwise for the time that one may need to get that far.
void waitForTheRest(const Path& trace) {
    const auto last = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    const auto isWriting = [&] {
        return std::ranges::any_of(Members({std::make_shared<TraceReader>(trace)}).all(),
                                   [](const auto& each) { return !each->isComplete().value_or(true); });
    };
    for (int turn = 0; !isInterrupted() && ::waitpid(-1, nullptr, WNOHANG) >= 0; ++turn) {
        if (turn == 50) log::info("waiting for the processes that the script has left running; Ctrl-C ends the wait");
        if (std::chrono::steady_clock::now() > last && !isWriting()) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
}

}  // namespace

int runScript(const RunArguments& arguments, bool json) {
    requireFlagsOfScript(arguments);
    const Edits edits(arguments.edits);
    if (!edits.empty() && edits.firstStep() < 0) throw InputError("--edit", "steps are counted from 0");
    requireWritableOutputs(arguments);
    const ScratchFolder scratch;
    // The script may change its folder.
    const Path path = arguments.trace ? std::filesystem::absolute(*arguments.trace) : scratch.path() / "run.gstrace";
    const Script script{.file = arguments.load.model,
                        .python = arguments.python.value_or(""),
                        .arguments = arguments.scriptArguments,
                        .verifies = arguments.verifies,
                        .compiles = arguments.compiles.value_or(true)};
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    auto target = startProgram(script, {}, json);
    // Ctrl-C reaches the script too, which ends as it would without genscope.
    stopOnInterrupt();
    makeWayForTrace(arguments);
    target->begin(path, {}, {}, {});
    const std::optional<int> status = runToEnd(*target);
    const std::string ending = status ? fmt::format("ended with status {}", *status) : "died";
    const int64_t steps = std::ssize(TraceReader(path).steps());
    if (!edits.empty() && !status) throw InputError(script.file, "its process is gone, so no edit can be run");
    const bool branches = !edits.empty() && !isInterrupted() && steps > 0;
    const int64_t branch = branches ? runBranch(*target, path, steps, edits) : 0;
    if (target->isAlive()) target->end(path);
    target.reset();
    if (status == 0) waitForTheRest(path);

    const bool hasSteps =
        std::ranges::any_of(Members({std::make_shared<TraceReader>(path)}).all(),
                            [](const auto& each) { return !each->steps().empty() || !each->ending().lost.empty(); });
    if (!hasSteps && isInterrupted()) return kInterrupted;
    if (!hasSteps) throw InputError(script.file, "it " + ending + ", and called no model that genscope could find");
    if (steps == 0 && !edits.empty())
        throw InputError(script.file, "only its child processes called a model, so no edit can be run");
    if (status.value_or(0) != 0) log::warn("the script " + ending);
    RunJudge run({std::make_shared<TraceReader>(path, branch)});
    const Verdict verdict = run.verdict();
    printOutcome(run, verdict, status, json);
    if (isInterrupted()) return kInterrupted;
    return status != 0 ? kFoundProblem : exitStatusOf(verdict);
}

}  // namespace genscope::cli
