#include "ui/panels/compare_panel.h"

#include <QComboBox>
#include <QFileDialog>
#include <QToolButton>

#include "core/base/shell.h"
#include "core/io/model_folder.h"
#include "core/session/opening.h"
#include "core/trace/describe.h"
#include "ui/panels/chart_panel.h"
#include "ui/panels/comparison_view.h"
#include "ui/state/session_store.h"
#include "ui/widgets/buttons.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

std::string shortNameOf(const ComparedSide& side) {
    return side.kind == ComparedSide::Kind::Command ? Path(splitCommand(side.text).back()).filename().string()
                                                    : modelNameOf(side.text);
}

}  // namespace

ComparePanel::ComparePanel(Debugger& debugger)
    : Panel(debugger.document()),
      debugger_(debugger),
      other_(new QComboBox),
      names_(plainLabel()),
      swap_(buttonFor("swapCompared", tr("Swap"), tr("The first should be the one that works"))),
      stop_(buttonFor("stopComparing", tr("Stop"), tr("End the comparison and the programs that it runs"))),
      room_(buttonFor("compareWorkspace", {}, {})),
      view_(new ComparisonView) {
    other_->setObjectName("compareWith");
    other_->setPlaceholderText(tr("Compare with…"));
    other_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
    other_->setMinimumContentsLength(22);
    names_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    room_->setCheckable(true);
    auto* top = new QHBoxLayout;
    top->addWidget(other_);
    top->addWidget(names_, 1);
    for (QToolButton* button : {stop_, swap_, room_}) top->addWidget(button);
    column().addLayout(top);
    column().addWidget(view_, 1);
    setRoomy(false);
    for (ChartView* chart : view_->charts())
        wireChart(*chart, *this, document(), [this](const QString& message) { view_->say(message); });
    connect(other_, &QComboBox::activated, this, &ComparePanel::pickOther);
    connect(view_, &ComparisonView::stepPicked, &document(), &Document::selectStep);
    connect(room_, &QToolButton::clicked, this, &ComparePanel::roomWanted);
    connect(stop_, &QToolButton::clicked, &worker_, &Worker::cancel);
    connect(swap_, &QToolButton::clicked, this, [this] {
        if (pair_) comparePair({(*pair_)[1], (*pair_)[0]}, hostOfPair_);
    });
    connect(&debugger, &Debugger::opened, this, [this](const QString& path) {
        if (path == ownOpening_ || !pair_) return;
        pair_.reset();
        hostOfPair_ = thisMachine();
        worker_.cancel();
        setShown(nullptr, false);
        Q_EMIT roomWanted(false);
    });
    connect(&debugger, &Debugger::replaced, this, [this] {
        otherFile_.reset();
        chosen_.reset();
    });
    connect(&worker_, &Worker::failed, view_, &ComparisonView::say);
    connect(&worker_, &Worker::cancelled, this, [this] { view_->say(tr("The comparison was stopped.")); });
    connect(&worker_, &Worker::finished, this, [this] { nextPair_ ? startPair() : refreshNow(); });
}

void ComparePanel::setRoomy(bool isRoomy) {
    room_->setChecked(isRoomy);
    room_->setText(isRoomy ? tr("Back to the Run") : tr("Show All"));
    room_->setToolTip(isRoomy ? tr("Bring the other panels back") : tr("Give the comparison the whole window"));
    view_->setRoomy(isRoomy);
    rowShown_ = -1;
    QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
}

void ComparePanel::setShown(std::shared_ptr<const Explanation> told, bool isOfOtherRun) {
    told_ = std::move(told);
    rowShown_ = -1;
    debugger_.setComparison(isOfOtherRun ? told_ : nullptr);
}

void ComparePanel::offerOthers(const Moment& moment) {
    constexpr size_t kMostEarlier = 8;
    const Path& path = moment.trace->path();
    std::vector<ComparedSide> others;
    QStringList names;
    for (const Branch& branch : moment.trace->branches()) {
        if (branch.id == moment.trace->branch()) continue;
        others.push_back({.text = path, .branch = branch.id});
        names << shown(describeBranch(branch));
    }
    if (otherFile_) {
        others.push_back({.text = *otherFile_});
        names << shown(otherFile_->filename().string());
    }
    const size_t own = others.size();
    if (std::exchange(earlierFor_, path) != path) earlier_ = sessions::earlier();
    for (const Path& earlier : earlier_) {
        if (earlier == path || earlier == otherFile_ || others.size() == own + kMostEarlier) continue;
        others.push_back({.text = earlier});
        names << tr("Earlier: %1").arg(shown(earlier.stem().stem().string()));
    }
    if (others != others_ || other_->count() == 0) {
        others_ = others;
        other_->clear();
        other_->addItems(names << tr("Another trace…"));
    }
    // With no choice made, a branch is compared with the line that it left. So is one that has just been made.
    const bool isNewBranch =
        std::exchange(branchesSeen_, moment.trace->branches().size()) < moment.trace->branches().size() &&
        moment.trace->branch() != 0;
    if (!chosen_ || isNewBranch || std::ranges::count(others_, *chosen_) == 0) {
        const auto branch = std::ranges::find(moment.trace->branches(), moment.trace->branch(), &Branch::id);
        chosen_ = branch->parent ? std::optional(ComparedSide{.text = path, .branch = branch->parent})
                  : own == 0     ? std::nullopt
                                 : std::optional(others_[own - 1]);
    }
    other_->setCurrentIndex(chosen_ && !pair_ ? static_cast<int>(std::ranges::find(others_, *chosen_) - others_.begin())
                                              : -1);
}

void ComparePanel::compareWith(const QString& file) {
    otherFile_ = pathOf(file);
    chosen_ = ComparedSide{.text = *otherFile_};
    pair_.reset();
    asked_ = {};
    refresh();
}

void ComparePanel::pickOther(int index) {
    if (index < std::ssize(others_)) {
        chosen_ = others_[index];
        pair_.reset();
    } else if (const QString name = QFileDialog::getOpenFileName(
                   this, tr("Compare With"), {}, tr("Traces and reports (*.gstrace *.zip);;All files (*)"));
               !name.isEmpty()) {
        return compareWith(name);
    }
    asked_ = {};
    refresh();
}

void ComparePanel::comparePair(const std::array<ComparedSide, 2>& sides, const HostPointer& host) {
    hostOfPair_ = host;
    pair_ = nextPair_ = sides;
    asked_ = {};
    Q_EMIT roomWanted(true);
    worker_.isBusy() ? worker_.cancel() : startPair();
}

void ComparePanel::startPair() {
    ComparisonRequest request{.sides = std::exchange(nextPair_, {}).value_or(std::array<ComparedSide, 2>()),
                              .python = debugger_.pythonOn(*hostOfPair_),
                              .host = hostOfPair_};
    setShown(nullptr, false);
    view_->say(tr("Comparing…"));
    request.say = [this](const std::string& what) {
        worker_.post([this, what] { view_->say(shown(what) + (what.ends_with('.') ? "" : "…")); });
    };
    worker_.start({}, [this, request](const Progress& progress) -> Worker::Completion {
        const auto compared = std::make_shared<const Compared>(compareSides(request, progress));
        return [this, compared, second = request.sides[1]] {
            if (!pair_ || nextPair_) return;
            setShown({compared, &compared->explanation}, true);
            if (compared->traces[1].empty()) return debugger_.setComparison(nullptr);
            const Path trace = second.kind == ComparedSide::Kind::Trace ? Path(second.text) : compared->traces[1];
            ownOpening_ = QString::fromStdString(std::filesystem::absolute(trace).string());
            if (!debugger_.isLive() || document().trace()->path() != trace) debugger_.openTrace(trace, {}, hostOfPair_);
            debugger_.enqueue([this, compared] {
                madeTraces_ = compared->scratch;  // only now, since the trace on view may have lain in the last one
                if (const auto& cause = compared->explanation.cause) document().select(*cause);
            });
        };
    });
    refreshNow();
}

void ComparePanel::compare(const Question& question) {
    if (question.other != asked_.other || question.own != asked_.own) {
        setShown(nullptr, false);
        view_->say(tr("Comparing…"));
    }
    asked_ = question;
    worker_.start({}, [this, question](const Progress& progress) -> Worker::Completion {
        const bool isOtherFile = question.other.text != question.own.text;
        const auto other = openTrace(question.other.text, question.other.branch);
        const TraceReader own(question.own.text, question.own.branch.value_or(0), question.own.request, progress);
        const auto told = std::make_shared<Explanation>(explainTraces(*other, own, progress));
        // A live session's trace is never closed, so the window's own verdict says whether it is whole.
        told->incomplete.clear();
        if (question.isIncomplete) told->incomplete.emplace_back("This trace");
        if (isOtherFile && other->mayLackSteps()) told->incomplete.emplace_back("The other trace");
        return [=, this] {
            if (!pair_) setShown(told, isOtherFile);
        };
    });
}

void ComparePanel::present(const Moment& moment) {
    other_->setEnabled(moment.trace != nullptr);
    if (moment.trace) offerOthers(moment);
    swap_->setVisible(pair_.has_value());
    stop_->setVisible(pair_ && worker_.isBusy());
    names_->setText(pair_ ? tr("First, which works: %1    Second: %2")
                                .arg(shown(shortNameOf((*pair_)[0])), shown(shortNameOf((*pair_)[1])))
                          : QString());
    names_->setToolTip(pair_ ? toolTipOf(shown((*pair_)[0].text) + "\n" + shown((*pair_)[1].text)) : QString());
    if (!pair_ && moment.whole && !moment.trace->onlyRequest()) return;  // until the request has been read
    if (!pair_ && chosen_ && !worker_.isBusy() && moment.trace && !moment.trace->steps().empty()) {
        const Question question{
            *chosen_,
            {.text = moment.trace->path(), .branch = moment.trace->branch(), .request = moment.request},
            moment.trace->steps().size(),
            moment.all().trace.get(),
            moment.all().verdict->complete == false};
        if (question != asked_) compare(question);
    } else if (!pair_ && !worker_.isBusy()) {
        setShown(nullptr, false);
        asked_ = {};
        view_->say({});
    }
    if (!told_ || std::exchange(rowShown_, moment.row) == moment.row) return;
    const bool isOfBranches = chosen_ && chosen_->branch && moment.trace;
    view_->present(told_, moment.row,
                   pair_          ? QStringList{tr("first"), tr("second")}
                   : isOfBranches ? QStringList{tr("first: branch %1").arg(*chosen_->branch),
                                                tr("second: branch %1").arg(moment.trace->branch())}
                                  : QStringList{tr("first: the other"), tr("second: this")});
}

}  // namespace genscope::ui
