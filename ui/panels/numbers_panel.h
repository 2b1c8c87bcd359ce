#pragma once

#include "ui/panels/chart_panel.h"
#include "ui/state/debugger.h"

class QComboBox;
class QPushButton;

namespace genscope::ui {

/// The real numbers behind the selected step, layer and head. The trace does not keep them, so they are recomputed.
class NumbersPanel : public ChartPanel {
    Q_OBJECT

public:
    explicit NumbersPanel(Debugger& debugger);

private:
    struct Subject {
        std::shared_ptr<const StepRecord> step;
        Focus focus;

        bool operator==(const Subject&) const = default;
    };

    Chart chartOf(const Moment& moment);
    Subject subjectOf(const Moment& moment) const;
    const char* wantedName() const;
    void compute(const Subject& subject);
    void pin();

    Debugger& debugger_;
    QComboBox* kind_;
    QPushButton* load_;
    QPushButton* pin_;
    Subject asked_;
    Subject computed_;
    std::string refusal_;  // why the target has no numbers for it
    std::vector<PinnedTensor> tensors_;
    TokenPieces pieces_;  // of their tokens
    std::optional<PinnedTensor> onView_;
};

}  // namespace genscope::ui
