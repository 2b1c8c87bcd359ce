#include "ui/state/stepper.h"

#include <QElapsedTimer>

#include "core/session/branching.h"
#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

void Stepper::setFault(const std::string& fault) {
    nextStepDiffers_ = std::exchange(fault_, fault) != fault || nextStepDiffers_;
    if (!fault.empty()) {
        const Fault& named = faultNamed(fault);
        Q_EMIT debugger_.announced(
            named.whatGoesWrong +
            (*named.dormantWith == 0 ? "." : tr(". It has no effect with %1.").arg(named.dormantWith)));
    }
    Q_EMIT debugger_.changed();
}

void Stepper::adoptFaultOf(const TraceReader& trace) {
    if (!trace.session().holdsSequence || trace.steps().empty()) return;
    const std::string fault = trace.recordOrStandIn(trace.steps().back().step)->fault;
    fault_ = std::ranges::any_of(allFaults(), [&](const Fault& each) { return each.name == fault; }) ? fault : "";
    nextStepDiffers_ = false;
}

void Stepper::stepEdited(const Edit& edit) {
    pause();
    advance(true, true, {edit});
}

void Stepper::setBreakpoints(Breakpoints breakpoints) {
    breakpoints_ = std::move(breakpoints);
    Q_EMIT debugger_.changed();
}

void Stepper::advance(bool once, bool mustBranch, const std::vector<Edit>& edits) {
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
            Advance request{.from = from,
                            .inputs = debugger_.inputs().segments(),
                            .options = debugger_.runOptions(),
                            .tampering = {fault_, edits},
                            .once = once,
                            .breakpoints = breakpoints_};
            if (breakpoints_.onFinding) request.breakpoints.allowed = debugger_.document().allowed();
            startAdvance(withBranch(std::move(request), *debugger_.document().trace(), leavesScript),
                         debugger_.inputs().entries());
        });
    });
}

void Stepper::chooseInstead(int64_t token) {
    pause();
    debugger_.whenLive([this, token] {
        const Moment& moment = debugger_.document().moment();
        if (!moment.record) return;
        startAdvance(choosingInstead(*debugger_.document().trace(), *moment.record, moment.row, token,
                                     moment.tokenText(token), debugger_.runOptions()),
                     {});
    });
}

void Stepper::startAdvance(Advance request, const InputList::Entries& fed) {
    pausing_ = false;
    running_ = request.mayRunAhead = !request.once;
    const QString what = request.once ? tr("Stepping") : tr("Running");
    debugger_.withSession(
        what, [this, fed, python = debugger_.pythonOn(*debugger_.host()), trustsCode = debugger_.trustsModel(),
               request = std::move(request)](LiveSession& live, const Progress& progress) {
            live.markDisposable(false);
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
        return [this, news, finding = live.finding(), stop = live.stop(), last = live.place()] {
            if (stop != last) debugger_.document().selectStep(stop.step);
            if (finding) debugger_.document().seek(*finding);
            Q_EMIT debugger_.announced(shown(news));
        };
    } catch (...) {
        showLatest();
        throw;
    }
}

}  // namespace genscope::ui
