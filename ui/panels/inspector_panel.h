#pragma once

#include "ui/panels/panel.h"
#include "ui/state/debugger.h"

class QPlainTextEdit;

namespace genscope::ui {

class Table;

/// Every tensor that the step was given, and how it differs from the step before. A live Python also gives its values.
class InspectorPanel : public Panel {
    Q_OBJECT

public:
    explicit InspectorPanel(Debugger& debugger);

protected:
    void present(const Moment& moment) override;

private:
    void askForValues(const Moment& moment);
    void listInputs(const Moment& moment);
    void showChosen();

    Debugger& debugger_;
    Table* table_;
    QPlainTextEdit* whole_;
    std::shared_ptr<const StepRecord> asked_;  // the step whose `values_` these are, or will be
    std::vector<std::string> values_;
    QString chosen_;  // the name and layers of the line whose values are shown whole
};

}  // namespace genscope::ui
