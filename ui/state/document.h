#pragma once

#include <QTimer>
#include <set>

#include "core/charts/moment.h"
#include "ui/state/request_focus.h"
#include "ui/state/selection.h"
#include "ui/state/worker.h"

namespace genscope::ui {

/// The trace on view, its findings and the selection in it. A live session and a stranger's file are alike to it.
class Document : public QObject {
    Q_OBJECT

public:
    Document();
    ~Document() override;

    /// Shows another trace or branch. A `followed` file is one that some other program may still be writing.
    void show(std::shared_ptr<TraceReader> trace, int64_t step, bool followed = false);
    /// The other processes of the run that is on view.
    void setOtherRanks(std::vector<std::shared_ptr<TraceReader>> ranks);
    /// Takes in new steps. If the last one was selected, the new last one is.
    void refresh();

    const TraceReader* trace() const { return trace_.get(); }
    int64_t stepCount() const { return trace_ ? std::ssize(trace_->steps()) : 0; }
    Selection& selection() { return selection_; }
    const Selection& selection() const { return selection_; }
    /// Clamped to the steps that there are.
    void selectStep(int64_t step);
    void select(const Finding& finding);
    /// For one of the whole run's, which may lie in another branch or trace.
    void selectInRun(const Finding& finding);
    /// Selects that finding, or else the first error or warning, once the rules have run, unless a step has been
    /// selected by then. With `keepsStep`, only a finding at that step will do.
    void seek(const Finding& finding = {}, bool keepsStep = false);
    /// For when the path no longer leads to the trace on view.
    void stopFollowing() { follower_.stop(); }

    /// The rules whose findings the user has accepted, as with `check --allow`.
    const std::vector<std::string>& allowed() const { return allowed_; }
    void setAllowed(const std::string& rule, bool isAllowed);

    const Moment& moment() const { return moment_; }
    /// Whether the findings and every view are up to date.
    bool isSettled() const;

Q_SIGNALS:
    void momentChanged();
    /// A followed file is about to be read again.
    void aboutToPoll();
    void findingSelected(const genscope::Finding& finding);
    void foundElsewhere(const genscope::Finding& finding);
    void failed(const QString& message);

private:
    struct BackgroundCheck;

    void publish();
    std::shared_ptr<const StepRecord> recordOrFetch(int64_t step);
    void narrow();
    bool loadHistory();
    void loadMoreHistory();
    void releaseFollowed();
    void judge();
    void selectSought();

    std::shared_ptr<TraceReader> trace_;
    std::vector<std::shared_ptr<TraceReader>> otherRanks_;
    Selection selection_;
    Moment moment_;
    std::shared_ptr<const Verdict> verdict_ = std::make_shared<Verdict>();
    std::shared_ptr<const Verdict> runVerdict_ = verdict_;
    std::shared_ptr<const RunIndex> runIndex_ = std::make_shared<RunIndex>();
    std::shared_ptr<const Occupancy> occupancy_ = std::make_shared<Occupancy>();
    std::shared_ptr<const std::map<int64_t, std::string>> notes_ = moment_.notes;
    std::vector<std::string> allowed_;
    RequestFocus focus_;
    QTimer publisher_;
    QTimer historyLoader_;
    QTimer follower_;
    bool followed_ = false;
    std::optional<Finding> sought_;
    bool keepsStep_ = false;
    std::shared_ptr<BackgroundCheck> check_;
    bool judgeAgain_ = false;
    std::set<int64_t> unreadable_;  // large steps that are damaged
    Worker checker_;
    Worker fetcher_;
};

}  // namespace genscope::ui
