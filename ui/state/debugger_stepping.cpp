#include <QElapsedTimer>

#include <fmt/format.h>

#include "core/trace/copy.h"
#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

void Debugger::setFault(const std::string& fault) {
    nextStepDiffers_ = std::exchange(fault_, fault) != fault || nextStepDiffers_;
    if (!fault.empty()) {
        const Fault& named = faultNamed(fault);
        Q_EMIT announced(named.whatGoesWrong +
                         (*named.dormantWith == 0 ? "." : tr(". It lies dormant with %1.").arg(named.dormantWith)));
    }
    Q_EMIT changed();
}

void Debugger::stepEdited(const std::string& edit) {
    pause();
    advance(true, true, {edit});
}

void Debugger::setBreakpoints(Breakpoints breakpoints) {
    breakpoints_ = std::move(breakpoints);
    Q_EMIT changed();
}

void Debugger::pause() {
    pausing_ = true;
}

void Debugger::cancel() {
    waiting_.clear();
    worker_.cancel();
}

std::string Debugger::branchLabel() const {
    if (!inputs_.blocks().empty()) {
        const Segment& first = *inputs_.blocks().front();
        return first.kind == Segment::Kind::Embeddings ? "with " + first.source : "other input";
    }
    if (!fault_.empty()) return fault_;
    const auto next = document_.trace()->recordIfKept(place().step + 1);
    return !next || next->fault.empty() ? "again" : "fault off";
}

void Debugger::advance(bool once, bool mustBranch, const std::vector<std::string>& edits) {
    inTurn([=, this] {
        const int64_t last = document_.stepCount() - 1;
        const bool differs = mustBranch || nextStepDiffers_ || !inputs_.blocks().empty();
        if (!canGoOn() || (place().step < last && !differs)) {
            const bool staysInTrace = once || !isLive();
            document_.selectStep(once ? place().step + 1 : last);
            if (staysInTrace) return;
        }
        waiting_.emplace_front([=, this] {
            const Place from = place();
            const bool branches = from.step < document_.stepCount() - 1;
            Advance request{from,
                            inputs_.segments(),
                            run_,
                            Tampering{fault_, edits},
                            !edits.empty() ? edits.front()
                            : branches     ? branchLabel()
                                           : "",
                            once,
                            breakpoints_};
            // With nothing new to feed, a branch gets what the old line was given here.
            if (branches && request.inputs.empty()) request.inputs = segmentsBefore(*document_.trace(), from.step + 1);
            startAdvance(std::move(request), inputs_.blocks());
        });
        goLive();
    });
}

void Debugger::chooseInstead(int64_t token) {
    pause();
    whenLive([this, token] {
        const Moment& moment = document_.moment();
        if (!moment.record) return;
        const StepRecord& step = *moment.record;
        Tampering tampering{step.fault, step.edits};
        tampering.edits.push_back(fmt::format("choose token={} row={}", token, moment.row));
        startAdvance({{place().branch, step.step - 1},
                      segmentsBefore(*moment.trace, step.step),
                      run_,
                      tampering,
                      fmt::format("choose \"{}\"", moment.tokenText(token))},
                     {});
    });
}

void Debugger::follow(Place place) {
    unsaved_ = true;
    if (place.branch != document_.trace()->branch()) {
        document_.show(std::make_shared<TraceReader>(live_->path(), place.branch), place.step);
    } else {
        document_.refresh();
    }
}

void Debugger::startAdvance(Advance request, const InputList::Blocks& fed) {
    pausing_ = false;
    running_ = !request.once;
    const QString what = request.once ? tr("Stepping") : tr("Running");
    withSession(
        what, [this, fed, request = std::move(request)](LiveSession& live, const Progress& progress) -> Worker::Sequel {
            constexpr int kMillisecondsBetweenViews = 50;
            QElapsedTimer sinceView;
            std::optional<Place> reached;
            const auto showLatest = [&] {
                if (reached) worker_.post([this, place = *reached] { follow(place); });
                sinceView.start();
            };
            const auto stepped = [&](Place place) {
                if (!std::exchange(reached, place)) {
                    worker_.post([this, fed] {
                        inputs_.markFed(fed);
                        nextStepDiffers_ = false;
                    });
                }
                if (!sinceView.isValid() || sinceView.elapsed() >= kMillisecondsBetweenViews) showLatest();
                return !pausing_;
            };
            try {
                const std::string news = live.advance(request, progress, stepped);
                showLatest();
                return [this, news] { Q_EMIT announced(shown(news)); };
            } catch (...) {
                showLatest();
                throw;
            }
        });
}

}  // namespace genscope::ui
