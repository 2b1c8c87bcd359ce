#include "ui/state/stepper.h"

#include <QElapsedTimer>

#include <fmt/format.h>

#include "core/trace/copy.h"
#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {
namespace {

/// With nothing new to feed, a branch gets what the old line was given there. A Python remembers that itself.
std::vector<Segment> inputsToRepeat(const TraceReader& trace, int64_t step) {
    return trace.session().holdsSequence ? segmentsBefore(trace, step) : std::vector<Segment>();
}

}  // namespace

void Stepper::setFault(const std::string& fault) {
    nextStepDiffers_ = std::exchange(fault_, fault) != fault || nextStepDiffers_;
    if (!fault.empty()) {
        const Fault& named = faultNamed(fault);
        Q_EMIT debugger_.announced(
            named.whatGoesWrong +
            (*named.dormantWith == 0 ? "." : tr(". It lies dormant with %1.").arg(named.dormantWith)));
    }
    Q_EMIT debugger_.changed();
}

void Stepper::stepEdited(const std::string& edit) {
    pause();
    advance(true, true, {edit});
}

void Stepper::setBreakpoints(Breakpoints breakpoints) {
    breakpoints_ = std::move(breakpoints);
    Q_EMIT debugger_.changed();
}

std::string Stepper::branchLabel() const {
    if (!debugger_.inputs().entries().empty()) {
        const Segment& first = *debugger_.inputs().entries().front();
        return first.kind == Segment::Kind::Embeddings ? "with " + first.source : "other input";
    }
    if (!fault_.empty()) return fault_;
    const auto next = debugger_.document().trace()->recordIfKept(debugger_.place().step + 1);
    return !next || next->fault.empty() ? "again" : "fault off";
}

void Stepper::advance(bool once, bool mustBranch, const std::vector<std::string>& edits) {
    debugger_.enqueue([=, this] {
        const int64_t last = debugger_.document().stepCount() - 1;
        const bool differs = mustBranch || nextStepDiffers_ || !debugger_.inputs().entries().empty();
        if (!debugger_.canGoOn() || (debugger_.place().step < last && !differs)) {
            const bool staysInTrace = once || !debugger_.isLive();
            debugger_.document().selectStep(once ? debugger_.place().step + 1 : last);
            if (staysInTrace) return;
        }
        debugger_.nextWhenLive([=, this] {
            const Place from = debugger_.place();
            const bool leavesScript =
                debugger_.isScript() && from.branch == 0 && (mustBranch || !debugger_.inputs().entries().empty());
            const bool branches = leavesScript || from.step < debugger_.document().stepCount() - 1;
            Advance request{from,
                            debugger_.inputs().segments(),
                            debugger_.runOptions(),
                            Tampering{fault_, edits},
                            !edits.empty() ? edits.front()
                            : branches     ? branchLabel()
                                           : "",
                            once,
                            breakpoints_};
            if (branches && request.inputs.empty())
                request.inputs = inputsToRepeat(*debugger_.document().trace(), from.step + 1);
            startAdvance(std::move(request), debugger_.inputs().entries());
        });
    });
}

void Stepper::chooseInstead(int64_t token) {
    pause();
    debugger_.whenLive([this, token] {
        const Moment& moment = debugger_.document().moment();
        if (!moment.record) return;
        const StepRecord& step = *moment.record;
        Tampering tampering{step.fault, step.edits};
        tampering.edits.push_back(fmt::format("choose token={} row={}", token, moment.row));
        startAdvance({{debugger_.place().branch, step.step - 1},
                      inputsToRepeat(*moment.trace, step.step),
                      debugger_.runOptions(),
                      tampering,
                      fmt::format("choose \"{}\"", moment.tokenText(token))},
                     {});
    });
}

void Stepper::startAdvance(Advance request, const InputList::Entries& fed) {
    pausing_ = false;
    running_ = !request.once;
    const QString what = request.once ? tr("Stepping") : tr("Running");
    debugger_.withSession(what, [this, fed, python = debugger_.python(), trustsCode = debugger_.trustsModel(),
                                 request = std::move(request)](LiveSession& live, const Progress& progress) {
        Advance ready = request;
        chat_.applyTemplate(ready, live, python, trustsCode, progress);
        return runOnWorker(std::move(ready), fed, live, progress);
    });
}

Worker::Completion Stepper::runOnWorker(Advance request, const InputList::Entries& fed, LiveSession& live,
                                        const Progress& progress) {
    constexpr int kMillisecondsBetweenViews = 50;
    QElapsedTimer sinceView;
    std::optional<Place> reached;
    const auto showLatest = [&] {
        if (reached) debugger_.worker().post([this, place = *reached] { debugger_.follow(place); });
        sinceView.start();
    };
    const auto stepped = [&](Place place) {
        if (!std::exchange(reached, place)) {
            debugger_.worker().post([this, fed] {
                debugger_.inputs().markFed(fed);
                nextStepDiffers_ = false;
            });
        }
        if (!sinceView.isValid() || sinceView.elapsed() >= kMillisecondsBetweenViews) showLatest();
        return !pausing_;
    };
    try {
        const std::string news = live.advance(std::move(request), progress, stepped);
        showLatest();
        return [this, news, finding = live.runner().finding()] {
            if (finding) debugger_.document().seek(*finding);
            Q_EMIT debugger_.announced(shown(news));
        };
    } catch (...) {
        showLatest();
        throw;
    }
}

}  // namespace genscope::ui
