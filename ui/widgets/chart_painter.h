#pragma once

#include "core/charts/chart.h"
#include "ui/widgets/heat_map.h"

namespace genscope::ui {

/// Draws a chart's patches, text and marks in a QCustomPlot. Its time goes with the pixels, and not with the cells.
class ChartPainter : public QCPLayerable {
public:
    ChartPainter(QCustomPlot* plot, const Chart& chart, const HeatMap& heat, const std::vector<Patch>& lit);

protected:
    QRect clipRect() const override;
    void applyDefaultAntialiasingHint(QCPPainter* painter) const override;
    void draw(QCPPainter* painter) override;

private:
    QRect pixelsOf(const Patch& patch) const;
    void drawPatches(QPainter& painter) const;
    void drawCells(QPainter& painter) const;
    void drawMarks(QPainter& painter) const;
    void drawExtent(QPainter& painter) const;

    const Chart& chart_;
    const HeatMap& heat_;
    const std::vector<Patch>& lit_;
};

}  // namespace genscope::ui
