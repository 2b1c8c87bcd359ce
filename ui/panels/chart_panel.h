#pragma once

#include "ui/panels/panel.h"
#include "ui/widgets/chart_view.h"
#include "ui/widgets/legend.h"

namespace genscope::ui {

/// Shows, side by side, the charts that a function makes of the moment.
class ChartPanel : public Panel {
    Q_OBJECT

public:
    using ChartFunction = std::function<std::vector<Chart>(const Moment&)>;

    ChartPanel(Document& document, ChartFunction maker);

    /// Beside the legend.
    void addControl(QWidget* control);
    /// Those that are in use.
    std::vector<ChartView*> views() const;

Q_SIGNALS:
    void failed(const QString& message);

protected:
    void present(const Moment& moment) override;

private:
    ChartView* addView();

    ChartFunction maker_;
    QLabel* problem_;
    QHBoxLayout* panes_;
    QHBoxLayout* footer_;
    Legend* legend_;
    std::vector<ChartView*> views_;
    std::string pickedRule_;
};

/// Ties a view to the selection, and gives it Copy and Save Data.
void wireChart(ChartView& view, QWidget& panel, Document& document,
               const std::function<void(const QString&)>& complain);

ChartPanel* makeStatePanel(Document& document);

}  // namespace genscope::ui
