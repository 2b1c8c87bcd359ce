#pragma once

#include "core/session/comparison.h"
#include "ui/panels/panel.h"
#include "ui/state/debugger.h"

class QComboBox;
class QLabel;
class QToolButton;

namespace genscope::ui {

class ComparisonView;

/// The trace on view beside another branch or an earlier run, or two things that were dropped together.
class ComparePanel : public Panel {
    Q_OBJECT

public:
    explicit ComparePanel(Debugger& debugger);

    /// Offers that trace, and chooses it.
    void compareWith(const QString& file);
    /// Runs what has to be run, so the user must have agreed to that. It then opens the second's trace.
    void comparePair(const std::array<ComparedSide, 2>& sides, const HostPointer& host);
    void setRoomy(bool isRoomy);
    bool isSettled() const override { return !worker_.isBusy() && !nextPair_; }

Q_SIGNALS:
    /// For the whole window, or no longer.
    void roomWanted(bool isWanted);

protected:
    void present(const Moment& moment) override;

private:
    struct Question {
        ComparedSide other, own;
        size_t steps = 0;
        const TraceReader* onView = nullptr;  // a path may come to hold another run
        bool isIncomplete = false;

        bool operator==(const Question&) const = default;
    };

    void offerOthers(const Moment& moment);
    void pickOther(int index);
    void compare(const Question& question);
    void startPair();
    void setShown(std::shared_ptr<const Explanation> told, bool isOfOtherRun);

    Debugger& debugger_;
    HostPointer hostOfPair_ = thisMachine();
    QComboBox* other_;
    QLabel* names_;
    QToolButton* swap_;
    QToolButton* stop_;
    QToolButton* room_;
    ComparisonView* view_;
    std::vector<ComparedSide> others_;
    std::optional<ComparedSide> chosen_;
    std::optional<Path> otherFile_;
    std::vector<Path> earlier_;  // the sessions that had ended when `earlierFor_` came on view
    Path earlierFor_;
    Question asked_;
    std::optional<std::array<ComparedSide, 2>> pair_;      // while it is what is shown
    std::optional<std::array<ComparedSide, 2>> nextPair_;  // until the worker is free
    std::shared_ptr<ScratchFolder> madeTraces_;
    std::shared_ptr<const Explanation> told_;
    QString ownOpening_;  // the trace that it has asked the debugger to open
    size_t branchesSeen_ = 0;
    int64_t rowShown_ = -1;
    Worker worker_;
};

}  // namespace genscope::ui
