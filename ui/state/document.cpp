#include "ui/state/document.h"

#include <QElapsedTimer>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/check/checker.h"
#include "core/check/reference_gaps.h"
#include "core/session/verdict.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui {

constexpr const char* kNotAllJudged = "the rules have not yet been run over all the steps";

/// The rules, folding over their own reader of the trace on the checker's thread.
struct Document::BackgroundCheck {
    Path path;
    int64_t branch = 0;
    bool isOurs = false;  // the live session's, which is not closed because it can go on
    std::shared_ptr<TraceReader> trace;
    std::optional<RunJudge> run;
    Checker checker;
    RunIndex runIndex;
    Occupancy occupancy;
    std::shared_ptr<const std::map<int64_t, std::string>> notes;

    struct Outcome {
        Verdict own;
        Verdict ofRun;
        bool isDone = false;
    };

    Verdict conclude(const Verdict& own, const Progress& progress) {
        try {
            runIndex.readRequests(*trace);
            if (!notes) notes = std::make_shared<std::map<int64_t, std::string>>(trace->notes());
        } catch (const InputError& error) {
            log::debug(error.what());  // the verdict names it
        }
        return run->verdict(progress, &own);
    }

    /// Works for a moment, so that the first findings of a long trace show at once. Returns whether it is done.
    bool judgeSlice(const Progress& progress) {
        constexpr int kMillisecondsPerSlice = 250;
        QElapsedTimer timer;
        timer.start();
        const int64_t count = std::ssize(trace->steps());
        trace->scan({checker.stepsSeen(), count}, [&](const auto& step) {
            report(progress, static_cast<double>(step->step), static_cast<double>(count));
            checker.add(*trace, step);
            runIndex.add(*step);
            occupancy.add(*step);
            return timer.elapsed() < kMillisecondsPerSlice;
        });
        return checker.stepsSeen() == count || trace->steps().empty();
    }

    Outcome advance(const Progress& progress) {
        if (!trace) trace = std::make_shared<TraceReader>(path, branch);
        if (isOurs) trace->takeAsComplete();
        if (!run) run.emplace(Ranks{trace});
        run->refresh();
        const bool done = judgeSlice(progress);
        Verdict verdict = storesVerdict(trace->session()) ? checkTrace(*trace)
                          : done                          ? checker.verdict(*trace, referenceGaps(*trace))
                                                          : checker.verdict();
        if (!done) verdict.remarks.emplace_back(kNotAllJudged);
        for (Finding& finding : verdict.findings) finding.branch = branch;
        Verdict ofRun = done ? conclude(verdict, progress) : verdict;
        for (const Finding& finding : ofRun.findings) {
            if (finding.rule == "rank-agreement" && !storesVerdict(trace->session()))
                verdict.findings.insert(std::ranges::lower_bound(verdict.findings, finding.step, {}, &Finding::step),
                                        finding);
        }
        run->members().disconnect();
        return {std::move(verdict), std::move(ofRun), done};
    }
};

Document::Document() {
    constexpr int kMillisecondsBetweenPolls = 300;
    publisher_.setSingleShot(true);
    historyLoader_.setInterval(1);
    follower_.setInterval(kMillisecondsBetweenPolls);
    connect(&publisher_, &QTimer::timeout, this, &Document::publish);
    connect(&historyLoader_, &QTimer::timeout, this, &Document::loadMoreHistory);
    connect(&selection_, &Selection::changed, this, [this] { publisher_.start(0); });
    connect(&follower_, &QTimer::timeout, this, [this] {
        Q_EMIT aboutToPoll();
        if (!follower_.isActive()) return;
        // A writer removes its log when it closes.
        if (!isPresent(Path(trace_->path()).concat("-wal"))) follower_.stop();
        refresh();
    });
    connect(&checker_, &Worker::failed, this, &Document::failed);
    connect(&fetcher_, &Worker::failed, this, &Document::failed);
    connect(&fetcher_, &Worker::finished, this, [this] { publisher_.start(0); });
    connect(&focus_, &RequestFocus::changed, this, [this] { publisher_.start(0); });
    connect(&checker_, &Worker::finished, this, [this] {
        if (judgeAgain_) judge();
    });
}

Document::~Document() = default;

void Document::show(std::shared_ptr<TraceReader> trace, int64_t step, bool followed) {
    const bool isOtherFile = !trace_ || trace_->path() != trace->path();
    if (trace_) trace_->disconnect();
    if (isOtherFile) otherRanks_.clear();
    unreadable_.clear();
    trace_ = std::move(trace);
    runVerdict_ = verdict_ = std::make_shared<Verdict>(Verdict{.remarks = {kNotAllJudged}});
    runIndex_ = std::make_shared<RunIndex>();
    occupancy_ = std::make_shared<Occupancy>();
    notes_ = Moment().notes;
    focus_.clear();
    check_ = std::make_shared<BackgroundCheck>(BackgroundCheck{trace_->path(), trace_->branch(), !followed});
    checker_.cancel();
    judge();
    followed_ = followed && isPresent(Path(trace_->path()).concat("-wal"));
    followed_ ? follower_.start() : follower_.stop();
    if (isOtherFile) selection_.pointAt(std::nullopt);
    if (isOtherFile) selection_.setRequest(std::nullopt);
    selection_.setLine(std::nullopt);
    selectStep(step);
    publish();
}

void Document::setOtherRanks(std::vector<std::shared_ptr<TraceReader>> ranks) {
    otherRanks_ = std::move(ranks);
    publisher_.start(0);
}

void Document::refresh() {
    if (!trace_) return;
    const bool wasAtEnd = selection_.step() == stepCount() - 1;
    try {
        if (trace_->refresh() && wasAtEnd) selection_.setStep(stepCount() - 1);
    } catch (const InputError& error) {
        follower_.stop();
        Q_EMIT failed(shown(error.what()));
    }
    judge();
    publisher_.start(0);
}

void Document::judge() {
    judgeAgain_ = checker_.isBusy();
    if (judgeAgain_) return;
    checker_.start({}, [this, judge = check_](const Progress& progress) -> Worker::Completion {
        const auto outcome = judge->advance(progress);
        return [this, judge, outcome, notes = judge->notes, runIndex = std::make_shared<RunIndex>(judge->runIndex),
                occupancy = std::make_shared<Occupancy>(judge->occupancy)] {
            if (judge != check_) return;
            judgeAgain_ = judgeAgain_ || !outcome.isDone;
            if (outcome.own != *verdict_) verdict_ = std::make_shared<Verdict>(outcome.own);
            runVerdict_ = std::make_shared<Verdict>(outcome.ofRun);
            runIndex_ = runIndex;
            occupancy_ = occupancy;
            if (notes) notes_ = notes;
            if (!judgeAgain_) selectSought();
            publisher_.start(0);
        };
    });
}

void Document::seek(const Finding& finding, bool keepsStep) {
    keepsStep_ = keepsStep;
    sought_ = finding;
    if (!checker_.isBusy()) selectSought();
}

void Document::selectSought() {
    const auto sought = std::exchange(sought_, std::nullopt);
    const auto verdict = verdict_;
    if (!sought || verdict->findings.empty()) return;
    const auto found = std::ranges::find_if(verdict->findings, [&](const Finding& finding) {
        return finding.rule == sought->rule && finding.step == sought->step;
    });
    const Finding& best = found != verdict->findings.end() ? *found : *leadingFinding(*verdict);
    if (keepsStep_ && best.step != sought->step) return;
    publish();
    select(best);
}

void Document::selectStep(int64_t step) {
    sought_.reset();
    const int64_t first = trace_ ? trace_->steps().first() : 0;
    selection_.setStep(std::min(std::max(step, first > 0 ? first : -1), stepCount() - 1));
}

void Document::select(const Finding& finding) {
    selectStep(finding.step);
    selection_.setRow(finding.row);
    // A plain step's request is in no server's batch, so choosing it would leave those steps blank.
    if (finding.request && trace_->steps().numbers().contains(finding.step) && trace_->steps()[finding.step].isServed)
        selection_.setRequest(finding.request);
    if (finding.layer) selection_.setLayer(*finding.layer);
    if (!finding.places.empty()) selection_.setLine(finding.places.front());
    Q_EMIT findingSelected(finding);
}

void Document::setAllowed(const std::string& rule, bool isAllowed) {
    std::erase(allowed_, rule);
    if (isAllowed) allowed_.push_back(rule);
    publisher_.start(0);
}

void Document::selectInRun(const Finding& finding) {
    const bool isOfThisTrace = finding.trace.empty() || finding.trace == trace_->path().filename();
    // A branch shares the steps before its first with its parent.
    const bool isOnView =
        isOfThisTrace &&
        (finding.branch == trace_->branch() ||
         (trace_->steps().numbers().contains(finding.step) && trace_->steps()[finding.step].branch == finding.branch));
    if (isOnView || finding.rule == "rank-agreement") return select(finding);
    Q_EMIT foundElsewhere(finding);
}

std::shared_ptr<const StepRecord> Document::recordOrFetch(int64_t step) {
    // Beyond this many figures, reading a step would hold the window up.
    constexpr int64_t kMostAtOnce = 40000;
    const StepOutline& outline = trace_->steps()[step];
    const ModelInfo& model = trace_->model(outline.model);
    if (outline.rows * outline.fed * (std::ssize(model.layers) + 10) <= kMostAtOnce) return trace_->record(step);
    auto kept = trace_->recordIfKept(step);
    if (kept || fetcher_.isBusy() || !unreadable_.insert(step).second) return kept;
    fetcher_.start({},
                   [=, this, address = trace_->addressOf(step),
                    trace = std::weak_ptr(trace_)](const Progress&) -> Worker::Completion {
                       return [=, this, record = readRecord(address)] {
                           if (trace.lock() != trace_) return;
                           unreadable_.erase(step);
                           trace_->keep(record);
                       };
                   });
    return nullptr;
}

void Document::narrow() try {
    const int64_t step = moment_.step();
    moment_ = focus_.narrow(moment_, selection_.request());
    const Outlines& steps = moment_.trace->steps();
    if (moment_.trace->onlyRequest() && steps.numbers().contains(step) && steps[step].fed > 0)
        moment_.record = moment_.trace->record(step);
} catch (const InputError& error) {
    moment_.record = nullptr;
    moment_.whyNoStep = printable(error.what());
}

bool Document::loadHistory() {
    constexpr int kMillisecondsPerSlice = 6;
    QElapsedTimer timer;
    timer.start();
    const int64_t step = moment_.whole ? moment_.step() : selection_.step();
    for (int64_t earlier = step - 1; earlier >= moment_.trace->steps().first() && earlier > step - kHistorySteps;
         --earlier) {
        if (timer.elapsed() >= kMillisecondsPerSlice) return false;
        try {
            if (moment_.whole) {
                moment_.trace->record(earlier);
            } else if (!trace_->steps()[earlier].isServed) {
                recordOrFetch(earlier);
            }
        } catch (const InputError& error) {
            log::debug(error.what());  // the verdict names it, and the step on view does not need it
        }
    }
    return true;
}

/// The views hear of it only at the end, since a redraw takes longer than a slice.
void Document::loadMoreHistory() {
    if (loadHistory()) publisher_.start(0);
    releaseFollowed();
}

void Document::publish() {
    publisher_.stop();
    if (!trace_) return;
    moment_ = {.trace = trace_,
               .verdict = verdict_,
               .runIndex = runIndex_,
               .occupancy = occupancy_,
               .runVerdict = runVerdict_,
               .notes = notes_};
    moment_.whyNoStep =
        stepCount() > 0 ? "This is before the first step." : "Press Step (F10) to run the first forward call.";
    try {
        const int64_t step = selection_.step();
        if (step >= 0) moment_.record = recordOrFetch(step);
        if (step >= 0) moment_.whyNoStep = fetcher_.isBusy() ? "Reading the step…" : "This step cannot be read.";
        for (const auto& rank : otherRanks_) {
            if (followed_) rank->refresh();
            moment_.otherRanks.push_back(
                {rank, Range{0, std::ssize(rank->steps())}.contains(step) ? rank->record(step) : nullptr});
            rank->disconnect();
        }
    } catch (const InputError& error) {
        moment_.whyNoStep = printable(error.what());
    }
    const auto within = [](int64_t index, int64_t count) { return std::max<int64_t>(std::min(index, count - 1), 0); };
    moment_.row = within(selection_.row(), moment_.record ? moment_.record->rows : 1);
    moment_.layer = within(selection_.layer(), std::ssize(moment_.model().layers));
    moment_.head = selection_.head();
    if (moment_.record && moment_.record->pool) narrow();
    loadHistory() ? historyLoader_.stop() : historyLoader_.start();
    Q_EMIT momentChanged();
    releaseFollowed();
}

void Document::releaseFollowed() {
    if (!followed_) return;
    trace_->disconnect();
    moment_.trace->disconnect();
}

bool Document::isSettled() const {
    return !publisher_.isActive() && !historyLoader_.isActive() && !checker_.isBusy() && !fetcher_.isBusy() &&
           !focus_.isBusy();
}

}  // namespace genscope::ui
