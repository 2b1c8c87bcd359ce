#include "ui/widgets/chart_view.h"

#include "ui/widgets/chart_painter.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

QCPRange spanOf(Range cells) {
    return {static_cast<double>(cells.begin) - 0.5, static_cast<double>(cells.end) - 0.5};
}

/// Viridis for magnitudes; blue through white to orange where the sign matters.
QCPColorGradient gradientFor(bool isSigned) {
    const QList<QRgb> stops = isSigned ? QList<QRgb>{0x0072B2, 0xF7F7F7, 0xD98A00}
                                       : QList<QRgb>{0x440154, 0x3B528B, 0x21918C, 0x5EC962, 0xFDE725};
    QCPColorGradient gradient;
    gradient.clearColorStops();
    for (int stop = 0; stop < stops.size(); ++stop)
        gradient.setColorStopAt(stop / static_cast<double>(stops.size() - 1), stops[stop]);
    gradient.setNanHandling(QCPColorGradient::nhTransparent);
    return gradient;
}

/// A label that is cut short with an ellipsis, and so never widens its panel.
class ElidedLabel : public QLabel {
protected:
    void paintEvent(QPaintEvent* /*event*/) override {
        QPainter painter(this);
        painter.setPen(palette().color(foregroundRole()));
        painter.drawText(rect(), Qt::AlignVCenter, fontMetrics().elidedText(text(), Qt::ElideRight, width()));
    }
};

}  // namespace

ChartView::ChartView()
    : plot_(new QCustomPlot),
      map_(new QCPColorMap(plot_->xAxis, plot_->yAxis)),
      scale_(new QCPColorScale(plot_)),
      note_(new ElidedLabel),
      empty_(plainLabel()),
      readout_(plainLabel({}, this)) {
    auto* layout = new QVBoxLayout(this);
    layout->setContentsMargins(0, 0, 0, 0);
    layout->setSpacing(0);
    layout->addWidget(note_);
    layout->addWidget(plot_, 1);
    layout->addWidget(empty_, 1);
    note_->setTextFormat(Qt::PlainText);
    note_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
    note_->setForegroundRole(QPalette::PlaceholderText);
    empty_->setAlignment(Qt::AlignCenter);
    empty_->setWordWrap(true);
    empty_->setForegroundRole(QPalette::PlaceholderText);
    readout_->setWindowFlags(Qt::ToolTip | Qt::WindowTransparentForInput);
    readout_->setFrameStyle(QFrame::StyledPanel);
    readout_->setMargin(4);

    plot_->setMinimumSize(120, 70);
    plot_->setInteractions(QCP::iRangeDrag | QCP::iRangeZoom);
    plot_->setFocusPolicy(Qt::StrongFocus);
    plot_->setContextMenuPolicy(Qt::ActionsContextMenu);
    plot_->installEventFilter(this);
    plot_->axisRect()->setMinimumMargins({4, 4, 8, 4});
    plot_->xAxis->setTicker(QSharedPointer<CellTicker>::create(chart_.x, *plot_->xAxis));
    map_->setInterpolate(false);
    map_->setColorScale(scale_);
    scale_->setBarWidth(8);
    scale_->setRangeDrag(false);
    scale_->setRangeZoom(false);
    plot_->plotLayout()->setColumnSpacing(0);
    auto* margins = new QCPMarginGroup(plot_);
    plot_->axisRect()->setMarginGroup(QCP::msTop | QCP::msBottom, margins);
    scale_->setMarginGroup(QCP::msTop | QCP::msBottom, margins);
    new ChartPainter(plot_, chart_, lit_);
    connect(plot_->xAxis, qOverload<const QCPRange&>(&QCPAxis::rangeChanged), this, [this] { heatIsStale_ = true; });
    connect(plot_, &QCustomPlot::beforeReplot, this, [this] {
        if (std::exchange(heatIsStale_, false)) fillHeat();
    });
    addActions();
    restyle();
    setChart({});
}

void ChartView::addActions() {
    const auto add = [this](const QString& text, const QList<QKeySequence>& keys, auto effect, bool inMenu = true) {
        auto* action = new QAction(text, this);
        action->setShortcuts(keys);
        action->setShortcutContext(Qt::WidgetWithChildrenShortcut);
        connect(action, &QAction::triggered, this, effect);
        (inMenu ? static_cast<QWidget*>(plot_) : this)->addAction(action);
    };
    add(tr("Zoom In"), {Qt::Key_Plus, Qt::Key_Equal}, [this] { zoom(0.7); });
    add(tr("Zoom Out"), {Qt::Key_Minus}, [this] { zoom(1 / 0.7); });
    add(tr("Show All"), {Qt::Key_A}, [this] {
        zoomed_ = true;
        showRanges(chart_.x.all, chart_.y.all);
    });
    add(tr("Reset Zoom"), {Qt::Key_0}, [this] { resetZoom(); });
    add({}, {Qt::Key_Left}, [this] { pan(-1, 0); }, false);
    add({}, {Qt::Key_Right}, [this] { pan(1, 0); }, false);
    add({}, {Qt::Key_Up}, [this] { pan(0, -1); }, false);
    add({}, {Qt::Key_Down}, [this] { pan(0, 1); }, false);
}

void ChartView::restyle() {
    const QColor quiet = theme::quietText();
    QFont small = font();
    small.setPointSizeF(0.85 * small.pointSizeF());
    plot_->setBackground(palette().color(QPalette::Base));
    for (QCPAxis* axis : {plot_->xAxis, plot_->yAxis, scale_->axis()}) {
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

void ChartView::showHeat() {
    const FloatArray& heat = chart_.heat.values;
    const bool hasHeat = !heat.values.empty();
    map_->setVisible(hasHeat);
    scale_->setVisible(hasHeat);
    QCPLayoutGrid* grid = plot_->plotLayout();
    if (hasHeat && scale_->layout() == nullptr) grid->addElement(0, 1, scale_);
    if (!hasHeat && scale_->layout() != nullptr && grid->take(scale_)) grid->simplify();
    if (!hasHeat) return;

    double least = HUGE_VAL;
    double most = -HUGE_VAL;
    for (const float value : heat.values) {
        if (!std::isfinite(value) || (chart_.heat.logarithmic && value <= 0)) continue;
        least = std::min<double>(least, value);
        most = std::max<double>(most, value);
    }
    const bool isSigned = least < 0;
    const bool logarithmic = chart_.heat.logarithmic && most > 30 * least;
    if (!(most > 0) && !isSigned) most = 1;
    most = std::max(most, isSigned ? -least : most);
    least = logarithmic ? std::max(least, 1e-9 * most) : isSigned ? -most : 0;
    scale_->setDataScaleType(logarithmic ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
    scale_->axis()->setTicker(logarithmic ? QSharedPointer<QCPAxisTicker>(new QCPAxisTickerLog)
                                          : QSharedPointer<QCPAxisTicker>::create());
    scale_->axis()->ticker()->setTickCount(3);
    scale_->axis()->setNumberPrecision(3);
    scale_->setDataRange({least, most});
    scale_->setGradient(gradientFor(isSigned));
    scale_->setLabel(shown(chart_.heat.label));
}

void ChartView::fillHeat() {
    const FloatArray& heat = chart_.heat.values;
    if (heat.values.empty()) return;
    // More columns than pixels are pooled, by their largest, over the stretch that is in sight.
    constexpr int64_t kMostColumns = 1024;
    const Range all{0, heat.shape[1]};
    const auto columnAt = [&](double x) {
        return std::clamp<int64_t>(std::llround(x) - chart_.x.all.begin, 0, all.end - 1);
    };
    const Range inSight = all.size() <= kMostColumns
                              ? all
                              : Range{columnAt(plot_->xAxis->range().lower), columnAt(plot_->xAxis->range().upper) + 1};
    const int64_t pool = (inSight.size() - 1) / kMostColumns + 1;
    const int columns = static_cast<int>((inSight.size() - 1) / pool + 1);
    const int lines = static_cast<int>(heat.shape[0]);
    // QCPColorMap cannot place a lone line or column, so one is drawn as two halves.
    const auto centres = [](int64_t first, int count, int64_t width) {
        const double begin = static_cast<double>(first) + static_cast<double>(width - 1) / 2;
        return count == 1 ? QCPRange(begin - 0.25, begin + 0.25)
                          : QCPRange(begin, begin + static_cast<double>((count - 1) * width));
    };
    map_->data()->setSize(std::max(columns, 2), std::max(lines, 2));
    map_->data()->setRange(centres(chart_.x.all.begin + inSight.begin, columns, pool),
                           centres(chart_.y.all.begin, lines, 1));
    const QCPRange scale = scale_->dataRange();
    for (int line = 0; line < std::max(lines, 2); ++line) {
        const float* values = heat.values.data() + std::min(line, lines - 1) * all.size();
        for (int column = 0; column < std::max(columns, 2); ++column) {
            const int64_t first = inSight.begin + std::min(column, columns - 1) * pool;
            float value = values[first];
            for (int64_t next = first + 1; next < std::min(first + pool, all.end); ++next) {
                if (std::isnan(value) || std::abs(values[next]) > std::abs(value)) value = values[next];
            }
            map_->data()->setCell(column, line,
                                  std::isnan(value) ? value : std::clamp<double>(value, scale.lower, scale.upper));
        }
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
    const Qt::Orientations free = hasSeries ? Qt::Horizontal : Qt::Horizontal | Qt::Vertical;
    plot_->axisRect()->setRangeDrag(free);
    plot_->axisRect()->setRangeZoom(free);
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

void ChartView::showRanges(Range x, Range y) {
    plot_->xAxis->setRange(spanOf(atLeast(x, 1)));
    if (chart_.series.empty()) plot_->yAxis->setRange(spanOf(atLeast(y, 1)));
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::setChart(Chart chart) {
    zoomed_ = zoomed_ && chart.x.label == chart_.x.label && chart.y.label == chart_.y.label;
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
    plot_->setVisible(!isEmpty);
    plot_->xAxis->setLabel(shown(chart_.x.label));
    plot_->yAxis->setLabel(shown(chart_.y.label));
    showHeat();
    showSeries();
    if (!zoomed_) showRanges(chart_.x.shown, chart_.y.shown);
    heatIsStale_ = true;
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::light(std::optional<int64_t> slot) {
    std::vector<Block> lit = slot && *slot >= 0 && chart_.lightFor ? chart_.lightFor(*slot) : std::vector<Block>();
    if (std::exchange(lit_, lit) != lit) plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::resetZoom() {
    zoomed_ = false;
    showRanges(chart_.x.shown, chart_.y.shown);
}

void ChartView::zoom(double factor) {
    zoomed_ = true;
    plot_->xAxis->scaleRange(factor);
    if (chart_.series.empty()) plot_->yAxis->scaleRange(factor);
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartView::pan(double right, double down) {
    constexpr double kShare = 0.2;
    zoomed_ = true;
    plot_->xAxis->moveRange(kShare * right * plot_->xAxis->range().size());
    if (chart_.series.empty()) plot_->yAxis->moveRange(kShare * down * plot_->yAxis->range().size());
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

QPoint ChartView::pointOf(int64_t x, int64_t y) const {
    return QPointF(plot_->xAxis->coordToPixel(static_cast<double>(x)),
                   plot_->yAxis->coordToPixel(static_cast<double>(y)))
        .toPoint();
}

Spot ChartView::spotAt(QPoint point) const {
    if (!chart_.spotAt || !plot_->axisRect()->rect().contains(point)) return {};
    return chart_.spotAt(std::llround(plot_->xAxis->pixelToCoord(point.x())),
                         std::llround(plot_->yAxis->pixelToCoord(point.y())));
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
        case QEvent::MouseButtonDblClick: resetZoom(); break;
        case QEvent::Wheel: zoomed_ = true; break;
        case QEvent::MouseMove: showReadout(mouse->buttons() == Qt::NoButton ? mouse->pos() : QPoint(-1, -1)); break;
        case QEvent::Hide:
        case QEvent::Leave: showReadout({-1, -1}); break;
        case QEvent::MouseButtonRelease:
            if ((mouse->pos() - pressedAt_).manhattanLength() >= QApplication::startDragDistance()) {
                zoomed_ = true;
            } else if (mouse->button() == Qt::LeftButton) {
                Q_EMIT picked(spotAt(mouse->pos()));
            }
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
