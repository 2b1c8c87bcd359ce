#pragma once

#include "core/charts/axis_view.h"
#include "ui/widgets/plot_library.h"

namespace genscope::ui {

/// The length of a drawn axis.
int pixelsOf(const QCPAxis& axis);
/// Those that it shows, if only in part.
Range cellsOf(const QCPAxis& axis);

/// Which part of a chart its plot shows, and the wheel, the drags and the keys that change that.
class ChartZoom : public QObject {
    Q_OBJECT

public:
    ChartZoom(QCustomPlot* plot, const Chart& chart);

    /// The chart has changed.
    void update();
    void reset();
    void showAll();
    /// With cells that are large enough for their values.
    void goTo(int64_t x, int64_t y);
    bool isChosen() const { return sides_[0].view.isChosen() || sides_[1].view.isChosen(); }
    bool showsAll() const;

Q_SIGNALS:
    /// The plot has its size and its ranges, and is about to be drawn.
    void framed();

protected:
    bool eventFilter(QObject* watched, QEvent* event) override;

private:
    struct Side {
        const Axis& axis;
        QCPAxis* drawn;
        AxisView view;
        Axis before;  // the last that was not empty

        Span span() const { return view.span(axis, pixelsOf(*drawn)); }
    };

    /// Those of `ways` that can move.
    std::vector<Side*> sidesIn(Qt::Orientations ways);
    void setRanges();
    void frame();
    void addActions();
    void zoom(Qt::Orientations ways, double factor, std::optional<QPointF> about = std::nullopt);
    void pan(QPointF pixels);
    void turnWheel(const QWheelEvent& event);

    QCustomPlot* plot_;
    const Chart& chart_;
    std::array<Side, 2> sides_;
    std::optional<QPoint> draggedFrom_;
    bool isDragging_ = false;
    QSize rangedFor_;
};

}  // namespace genscope::ui
