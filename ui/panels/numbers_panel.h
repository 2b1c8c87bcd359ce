#pragma once

#include "ui/panels/chart_panel.h"
#include "ui/state/asked.h"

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
        StepKey step;
        Focus focus;

        bool operator==(const Subject&) const = default;
    };

    struct Numbers {
        std::vector<PinnedTensor> tensors;
        TokenPieces pieces;  // of their tokens
    };

    Chart chartOf(const Moment& moment);
    Subject subjectOf(const Moment& moment) const;
    const char* wantedName() const;
    void pin();

    Debugger& debugger_;
    QComboBox* kind_;
    QPushButton* load_;
    QPushButton* pin_;
    Asked<Subject, Numbers> numbers_;
    std::optional<PinnedTensor> onView_;
};

}  // namespace genscope::ui
