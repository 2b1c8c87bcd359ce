#pragma once

#include "ui/panels/panel.h"
#include "ui/state/debugger.h"
#include "ui/state/prefix_on_view.h"
#include "ui/widgets/text.h"

class QLineEdit;

namespace genscope::ui {

class Table;

/// Runs branches with a prefix left out or changed, and lists what came of them. The view stays where it was.
class ExperimentPanel : public Panel {
    Q_OBJECT

protected:
    ExperimentPanel(Debugger& debugger, Table* table, QString invitation);

    /// Runs on the worker's thread, and gives what then fills the table.
    using Experiment = std::function<Worker::Completion(LiveSession&, const TraceReader&, const Prefix&,
                                                        const RunOptions&, const Progress&)>;
    void run(const Experiment& experiment);
    void present(const Moment& moment) override;

    Debugger& debugger() { return debugger_; }
    Table& table() { return *table_; }
    QHBoxLayout& controls() { return *line_; }

private:
    Debugger& debugger_;
    Table* table_;
    QString invitation_;
    QWidget* controls_;
    QHBoxLayout* line_;
    PrefixOnView prefix_;
    Path listedFor_;
};

/// How far a prefix moved each token after it, beside the same text without the prefix.
class EffectPanel : public ExperimentPanel {
    Q_OBJECT

public:
    explicit EffectPanel(Debugger& debugger);

private:
    void measure();

    QLabel* subject_ = plainLabel();
    int64_t branch_ = 0;  // whose tokens are listed
};

/// The outputs with a prefix at several scales, or blended with another.
class SweepPanel : public ExperimentPanel {
    Q_OBJECT

public:
    explicit SweepPanel(Debugger& debugger);

private:
    void sweep(const std::function<std::vector<PrefixVariant>(const Prefix&)>& vary);
    void sweepScales();
    void blend();

    QLineEdit* scales_;
};

}  // namespace genscope::ui
