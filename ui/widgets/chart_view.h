#pragma once

#include <QLabel>

#include "core/charts/chart.h"

class QCustomPlot;
class QToolButton;

namespace genscope::ui {

class ChartZoom;
class HeatMap;

/// Draws one chart on a QCustomPlot, with zoom, pan and a readout under the pointer.
class ChartView : public QWidget {
    Q_OBJECT

public:
    ChartView();

    void setChart(Chart chart);
    const Chart& chart() const { return chart_; }
    void light(std::optional<int64_t> slot);
    const std::vector<Patch>& lit() const { return lit_; }
    void resetZoom();
    /// Zooms in on a cell.
    void goTo(int64_t x, int64_t y);

    QCustomPlot* plot() const { return plot_; }
    /// The middle of a cell, in the plot's pixels.
    QPoint pointOf(int64_t x, int64_t y) const;
    QString readout() const { return readout_->isVisible() ? readout_->text() : QString(); }

Q_SIGNALS:
    void pointed(std::optional<int64_t> slot);
    /// These cells are about to be drawn, in so many pixels.
    void framed(genscope::Range columns, genscope::Range lines, QSize size);
    void picked(const genscope::Spot& spot);

protected:
    bool eventFilter(QObject* watched, QEvent* event) override;
    void changeEvent(QEvent* event) override;

private:
    void restyle();
    void showSeries();
    void offerZoom();
    Spot spotAt(QPoint point) const;
    void showReadout(QPoint point);

    Chart chart_;
    std::vector<Patch> lit_;
    QCustomPlot* plot_;
    HeatMap* heat_;
    ChartZoom* zoom_;
    QToolButton* whole_;
    QLabel* note_;
    QLabel* empty_;
    QLabel* readout_;
    QPoint pressedAt_;
};

}  // namespace genscope::ui
