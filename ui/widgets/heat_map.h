#pragma once

#include "core/charts/pooled_heat.h"
#include "ui/widgets/plot_library.h"

namespace genscope::ui {

/// Shows a chart's heat, if it has any, with a colour scale beside the plot.
class HeatMap : public QObject {
public:
    HeatMap(QCustomPlot* plot, const Chart& chart);

    /// The chart has changed.
    void update();
    /// The plot's size or ranges may have.
    void fit();
    void draw(QPainter& painter) const;

    const PooledHeat& pooled() const { return pooled_; }
    /// Nothing for a blank cell.
    std::optional<QColor> colourAt(int64_t x, int64_t y) const;
    QCPAxis* axis() const { return bar_->axis(); }

private:
    QRgb colourOf(float value) const;

    QCustomPlot* plot_;
    const Chart& chart_;
    QCPColorScale* bar_;
    HeatScale scale_;
    std::array<QRgb, 256> colours_{};
    PooledHeat pooled_;
    QImage picture_;
    std::optional<std::tuple<Range, Range, QSize>> pooledFor_;
};

}  // namespace genscope::ui
