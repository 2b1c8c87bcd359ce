#include "ui/widgets/chart_view.h"

#include "ui/widgets/cell_ticker.h"
#include "ui/widgets/chart_painter.h"
#include "ui/widgets/chart_zoom.h"
#include "ui/widgets/heat_map.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

ChartView::ChartView()
    : plot_(new QCustomPlot(this)),
      heat_(new HeatMap(plot_, chart_)),
      zoom_(new ChartZoom(plot_, chart_)),
      whole_(new QToolButton),
      note_(new ElidedLabel),
      empty_(plainLabel()),
      readout_(plainLabel({}, this)) {
    auto* layout = new QVBoxLayout(this);
    layout->setContentsMargins(0, 0, 0, 0);
    layout->setSpacing(0);
    auto* heading = new QHBoxLayout;
    heading->addWidget(note_, 1);
    heading->addWidget(whole_);
    layout->addLayout(heading);
    // The sentence covers the plot, which would lose the keyboard if it were hidden.
    auto* stack = new QGridLayout;
    stack->addWidget(plot_, 0, 0);
    stack->addWidget(empty_, 0, 0);
    layout->addLayout(stack, 1);
    empty_->raise();
    empty_->setBackgroundRole(QPalette::Base);
    empty_->setAutoFillBackground(true);
    empty_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Ignored);
    note_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
    note_->setForegroundRole(QPalette::PlaceholderText);
    empty_->setAlignment(Qt::AlignCenter);
    empty_->setWordWrap(true);
    empty_->setForegroundRole(QPalette::PlaceholderText);
    readout_->setWindowFlags(Qt::ToolTip | Qt::WindowTransparentForInput);
    readout_->setFrameStyle(QFrame::StyledPanel);
    readout_->setMargin(4);
    whole_->setAutoRaise(true);
    whole_->setFocusPolicy(Qt::NoFocus);
    whole_->setFixedHeight(note_->sizeHint().height());
    whole_->setToolTip(tr("The wheel zooms, and dragging pans. To zoom along one axis, turn the wheel over it."));
    connect(whole_, &QToolButton::clicked, this, [this] { zoom_->isChosen() ? zoom_->reset() : zoom_->showAll(); });
    connect(zoom_, &ChartZoom::framed, this,
            [this] { chart_.makeLines(cellsOf(*plot_->yAxis), pixelsOf(*plot_->yAxis)); });
    connect(zoom_, &ChartZoom::framed, heat_, &HeatMap::fit);
    connect(zoom_, &ChartZoom::framed, this, &ChartView::offerZoom);
    connect(zoom_, &ChartZoom::framed, this,
            [this] { Q_EMIT framed(cellsOf(*plot_->xAxis), cellsOf(*plot_->yAxis), plot_->axisRect()->size()); });

    plot_->setPlottingHint(QCP::phImmediateRefresh, false);  // so that one paint serves all the views
    plot_->setMinimumSize(120, 70);
    plot_->setFocusPolicy(Qt::StrongFocus);
    plot_->setContextMenuPolicy(Qt::ActionsContextMenu);
    plot_->installEventFilter(this);
    plot_->axisRect()->setMinimumMargins({4, 4, 8, 4});
    plot_->xAxis->setTicker(QSharedPointer<CellTicker>::create(chart_.x, *plot_->xAxis));
    new ChartPainter(plot_, chart_, *heat_, lit_);
    restyle();
    setChart({});
}

void ChartView::offerZoom() {
    whole_->setText(zoom_->isChosen() ? tr("Reset zoom") : tr("Show all"));
    whole_->setVisible(chart_.whyEmpty.empty() && (zoom_->isChosen() || !zoom_->showsAll()));
}

void ChartView::restyle() {
    const QColor quiet = theme::quietText();
    QFont small = font();
    small.setPointSizeF(0.85 * small.pointSizeF());
    plot_->setBackground(palette().color(QPalette::Base));
    for (QCPAxis* axis : {plot_->xAxis, plot_->yAxis, heat_->axis()}) {
        axis->setBasePen(theme::faded(quiet));
        axis->setTickPen(theme::faded(quiet));
        axis->setTickLength(0, 3);
        axis->setSubTicks(false);
        axis->setTickLabelColor(quiet);
        axis->setLabelColor(quiet);
        axis->setTickLabelFont(small);
        axis->setLabelFont(small);
        axis->setTickLabelPadding(2);
        axis->setLabelPadding(1);
        axis->setPadding(1);
        axis->grid()->setVisible(false);
    }
}

void ChartView::showSeries() {
    plot_->clearGraphs();
    const bool hasSeries = !chart_.series.empty();
    plot_->yAxis->setRangeReversed(!hasSeries);
    plot_->yAxis->setNumberPrecision(3);
    plot_->yAxis->setTicker(hasSeries ? QSharedPointer<QCPAxisTicker>::create()
                                      : QSharedPointer<QCPAxisTicker>(new CellTicker(chart_.y, *plot_->yAxis)));
    plot_->yAxis->ticker()->setTickCount(3);
    double most = 0;
    for (const Series& series : chart_.series) {
        QCPGraph* graph = plot_->addGraph();
        graph->setData({series.x.begin(), series.x.end()}, {series.y.begin(), series.y.end()}, true);
        graph->setPen(QPen(theme::colourOf(series.ink), series.ink == Ink::Norm ? 2 : 1));
        if (series.x.size() < 24) graph->setScatterStyle({QCPScatterStyle::ssDisc, 4});
        for (const double value : series.y) most = std::isfinite(value) ? std::max(most, value) : most;
    }
    if (hasSeries) plot_->yAxis->setRange(0, most > 0 ? 1.08 * most : 1);
}

void ChartView::setChart(Chart chart) {
    chart_ = std::move(chart);
    const bool isEmpty = !chart_.whyEmpty.empty();
    const bool hasProblem = !chart_.problem.empty();
    QPalette colours;
    if (hasProblem) colours.setColor(QPalette::PlaceholderText, theme::colourOf(Ink::Wrong));
    note_->setPalette(colours);
    note_->setText(shown(hasProblem ? chart_.problem : chart_.note));
    note_->setToolTip(toolTipOf(shownLines(hasProblem ? chart_.problem + "\n" + chart_.note : chart_.note)));
    empty_->setText(shown(chart_.whyEmpty));
    empty_->setVisible(isEmpty);
    plot_->xAxis->setLabel(shown(chart_.x.label));
    plot_->yAxis->setLabel(shown(chart_.y.label));
    heat_->update();
    showSeries();
    zoom_->update();
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::light(std::optional<int64_t> slot) {
    std::vector<Patch> lit = slot && *slot >= 0 && chart_.lightFor ? chart_.lightFor(*slot) : std::vector<Patch>();
    if (std::exchange(lit_, lit) != lit) plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::resetZoom() {
    zoom_->reset();
}

void ChartView::goTo(int64_t x, int64_t y) {
    zoom_->goTo(x, y);
}

QPoint ChartView::pointOf(int64_t x, int64_t y) const {
    return QPointF(plot_->xAxis->coordToPixel(static_cast<double>(x)),
                   plot_->yAxis->coordToPixel(static_cast<double>(y)))
        .toPoint();
}

Spot ChartView::spotAt(QPoint point) const {
    if (!chart_.spotAt || !plot_->axisRect()->rect().contains(point)) return {};
    const auto [x, y] = heat_->pooled().sourceOf(std::llround(plot_->xAxis->pixelToCoord(point.x())),
                                                 std::llround(plot_->yAxis->pixelToCoord(point.y())));
    return chart_.spotAt(x, y);
}

void ChartView::showReadout(QPoint point) {
    const Spot spot = spotAt(point);
    readout_->setText(shownLines(spot.text));
    readout_->adjustSize();
    QPoint corner = plot_->mapToGlobal(point) + QPoint(14, 18);
    const QRect room = screen()->availableGeometry();
    corner.setX(std::max(std::min(corner.x(), room.right() - readout_->width()), room.left()));
    if (corner.y() + readout_->height() > room.bottom()) corner.ry() -= readout_->height() + 28;
    readout_->move(corner);
    readout_->setVisible(!spot.text.empty());
    Q_EMIT pointed(spot.slot);
}

bool ChartView::eventFilter(QObject* watched, QEvent* event) {
    const auto* mouse = dynamic_cast<QMouseEvent*>(event);
    switch (event->type()) {
        case QEvent::MouseButtonPress: pressedAt_ = mouse->pos(); break;
        case QEvent::MouseMove: showReadout(mouse->buttons() == Qt::NoButton ? mouse->pos() : QPoint(-1, -1)); break;
        case QEvent::Hide:
        case QEvent::Leave: showReadout({-1, -1}); break;
        case QEvent::MouseButtonRelease:
            if (mouse->button() == Qt::LeftButton &&
                (mouse->pos() - pressedAt_).manhattanLength() < QApplication::startDragDistance())
                Q_EMIT picked(spotAt(mouse->pos()));
            break;
        default: break;
    }
    return QWidget::eventFilter(watched, event);
}

void ChartView::changeEvent(QEvent* event) {
    if (event->type() == QEvent::PaletteChange) {
        restyle();
        setChart(Chart(chart_));
    }
    QWidget::changeEvent(event);
}

}  // namespace genscope::ui
