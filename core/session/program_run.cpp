#include "core/session/program_run.h"

#include <chrono>
#include <thread>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/session/members.h"
#include "core/trace/trace_file.h"
#include "core/trace/vocabulary.h"

namespace genscope {
namespace {

std::optional<int> runToEnd(DebugSession& session, const std::function<bool()>& isInterrupted,
                            const AfterStep& afterStep) try {
    const Progress passOnInterrupt = [&, isPassedOn = false](double) mutable {
        if (isInterrupted() && !std::exchange(isPassedOn, true)) session.target()->info().host->interrupt();
    };
    const std::function<bool(Place)> stepped = [&, last = Place()](Place place) mutable {
        if (std::exchange(last, place) != place && afterStep) afterStep(session);
        return true;
    };
    while (!session.hasExited())
        session.advance({.from = session.place(), .once = false, .mayRunAhead = !afterStep}, passOnInterrupt, stepped);
    return session.latest().status;
} catch (const std::runtime_error& error) {
    if (session.target()->isAlive()) throw;
    log::warn(error.what());
    return std::nullopt;
}

/// That of the call which the step served, so that a branch differs from the program only by its edits.
Sampling samplingAt(const TraceReader& trace, int64_t step) {
    const auto record = trace.record(step);
    const auto id = record->sequences.empty() ? std::nullopt : record->sequences.front().request;
    const std::optional<Request> request = id ? trace.request(*id) : std::nullopt;
    return request ? decodingOf(*request).sampling : Sampling();
}

/// From the first edited step, as far as the program went. Gives the branch's number.
int64_t runBranch(DebugSession& session, int64_t steps, const EditSchedule& edits,
                  const std::function<bool()>& isInterrupted, const AfterStep& afterStep) {
    if (edits.lastStep() >= steps) {
        throw InputError("--edit",
                         fmt::format("there is no step {}; the script's last is {}", edits.lastStep(), steps - 1));
    }
    const int64_t first = edits.firstStep();
    const Sampling sampling = samplingAt(TraceReader(session.path()), first);
    session.advance({.from = {0, first - 1},
                     .options = {.maxNewTokens = steps - first, .ignoreEos = true, .sampling = sampling},
                     .label = edits.at(first).front().text(),
                     .once = false,
                     .breakpoints = {.step = steps - 1},
                     .laterEdits = edits,
                     .mayRunAhead = !afterStep},
                    {}, [&](Place) {
                        if (afterStep) afterStep(session);
                        return !isInterrupted();
                    });
    return session.place().branch;
}

/// For the processes that the script has left running: for as long as one of
/// them writes a trace, and otherwise for the time that one may need to get that far.
void waitForTheRest(Host& host, const Path& trace, const std::function<bool()>& isInterrupted) try {
    const auto last = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    const auto isWriting = [&] {
        return std::ranges::any_of(Members({std::make_shared<TraceReader>(trace)}).all(),
                                   [](const auto& each) { return !each->isComplete().value_or(true); });
    };
    for (int turn = 0; !isInterrupted() && host.hasLeftovers(); ++turn) {
        if (turn == 50) log::info("waiting for the processes that the script has left running; Ctrl-C ends the wait");
        if (std::chrono::steady_clock::now() > last && !isWriting()) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
} catch (const LinkLost& loss) {
    log::warn(loss.what());
    Database first(trace, Database::Mode::Amend);
    addLoss(first, "the connection to its host was lost before the script's other processes had ended");
}

}  // namespace

std::string ProgramRun::describeEnding() const {
    return status ? fmt::format("ended with status {}", *status) : "died";
}

ProgramRun runProgram(std::shared_ptr<Target> program, const Path& script, const Path& trace, const EditSchedule& edits,
                      const std::function<bool()>& isInterrupted, const AfterStep& afterStep) {
    ProgramRun run;
    const HostPointer host = program->info().host;
    {
        DebugSession session(std::move(program), trace, {});
        run.status = runToEnd(session, isInterrupted, afterStep);
        run.steps = std::ssize(TraceReader(trace).steps());
        if (!edits.empty() && !run.status) throw InputError(script, "its process is gone, so no edit can be run");
        if (!edits.empty() && !isInterrupted() && run.steps > 0)
            run.branch = runBranch(session, run.steps, edits, isInterrupted, afterStep);
        session.close();
    }
    if (run.status == 0) waitForTheRest(*host, trace, isInterrupted);
    run.hasTrace = std::ranges::any_of(Members({std::make_shared<TraceReader>(trace)}).all(), [](const auto& each) {
        return !each->steps().empty() || !each->ending().lost.empty();
    });
    return run;
}

}  // namespace genscope
