#pragma once

#include "ui/panels/chart_panel.h"
#include "ui/state/asked.h"
#include "ui/state/prefix_on_view.h"

class QComboBox;

namespace genscope::ui {

/// A map of all attention heads, by how much each reads a prefix at the selected step.
class HeadsPanel : public ChartPanel {
    Q_OBJECT

public:
    explicit HeadsPanel(Debugger& debugger);

Q_SIGNALS:
    void silenceWanted();

private:
    Chart chartOf(const Moment& moment);
    void offerRows(const Prefix& prefix);

    Debugger& debugger_;
    QComboBox* rows_;
    PrefixOnView prefix_;
    std::shared_ptr<const Prefix> offered_;
    Asked<std::pair<StepKey, std::shared_ptr<const Prefix>>, HeadShares> shares_;
};

/// For the panels that have nothing to show without one.
QString whyNoPrefix();

}  // namespace genscope::ui
