#include "ui/widgets/chart_zoom.h"

namespace genscope::ui {
namespace {

constexpr Qt::Orientations kBothWays = Qt::Horizontal | Qt::Vertical;

double along(const QCPAxis& axis, QPointF point) {
    return axis.orientation() == Qt::Horizontal ? point.x() : point.y();
}

}  // namespace

int pixelsOf(const QCPAxis& axis) {
    return std::max(axis.orientation() == Qt::Horizontal ? axis.axisRect()->width() : axis.axisRect()->height(), 1);
}

Range cellsOf(const QCPAxis& axis) {
    return Span{axis.range().lower + 0.5, axis.range().upper + 0.5}.cells();
}

ChartZoom::ChartZoom(QCustomPlot* plot, const Chart& chart)
    : QObject(plot), plot_(plot), chart_(chart), sides_{{{chart.x, plot->xAxis}, {chart.y, plot->yAxis}}} {
    plot->installEventFilter(this);
    connect(plot, &QCustomPlot::beforeReplot, this, &ChartZoom::setRanges);
    connect(plot, &QCustomPlot::afterLayout, this, &ChartZoom::frame);
    addActions();
}

void ChartZoom::addActions() {
    constexpr double kCloser = 0.7;
    const auto add = [this](const QString& text, const QList<QKeySequence>& keys, auto effect) {
        auto* action = new QAction(text, this);
        action->setShortcuts(keys);
        action->setShortcutContext(Qt::WidgetWithChildrenShortcut);
        connect(action, &QAction::triggered, this, effect);
        // The plot's own actions make its menu.
        (text.isEmpty() ? plot_->parentWidget() : plot_)->addAction(action);
    };
    add(tr("Zoom In"), {Qt::Key_Plus, Qt::Key_Equal}, [this] { zoom(kBothWays, kCloser); });
    add(tr("Zoom Out"), {Qt::Key_Minus}, [this] { zoom(kBothWays, 1 / kCloser); });
    add(tr("Wider Cells"), {Qt::SHIFT | Qt::Key_Right}, [this] { zoom(Qt::Horizontal, 0.5); });
    add(tr("Narrower Cells"), {Qt::SHIFT | Qt::Key_Left}, [this] { zoom(Qt::Horizontal, 2); });
    add(tr("Taller Cells"), {Qt::SHIFT | Qt::Key_Up}, [this] { zoom(Qt::Vertical, 0.5); });
    add(tr("Shorter Cells"), {Qt::SHIFT | Qt::Key_Down}, [this] { zoom(Qt::Vertical, 2); });
    add(tr("Show All"), {Qt::Key_A}, [this] { showAll(); });
    add(tr("Reset Zoom"), {Qt::Key_0}, [this] { reset(); });
    const auto addPan = [&](Qt::Key key, double right, double down) {
        constexpr double kShare = 0.2;
        add({}, {key},
            [=, this] { pan(kShare * QPointF(right * pixelsOf(*plot_->xAxis), down * pixelsOf(*plot_->yAxis))); });
    };
    addPan(Qt::Key_Left, -1, 0);
    addPan(Qt::Key_Right, 1, 0);
    addPan(Qt::Key_Up, 0, -1);
    addPan(Qt::Key_Down, 0, 1);
}

std::vector<ChartZoom::Side*> ChartZoom::sidesIn(Qt::Orientations ways) {
    std::vector<Side*> sides;
    if (ways.testFlag(Qt::Horizontal)) sides.push_back(&sides_.front());
    if (ways.testFlag(Qt::Vertical) && chart_.series.empty()) sides.push_back(&sides_.back());
    return sides;
}

void ChartZoom::update() {
    // A view is empty for a moment while its step is read or run again.
    if (!chart_.whyEmpty.empty() || chart_.x.all.size() == 0) return;
    if (chart_.x.label != sides_[0].before.label || chart_.y.label != sides_[1].before.label) reset();
    for (Side& side : sides_) {
        side.view.carryOver(side.before, side.axis);
        side.before = {.label = side.axis.label, .all = side.axis.all, .followed = side.axis.followed};
    }
}

void ChartZoom::setRanges() {
    rangedFor_ = plot_->axisRect()->size();
    for (const Side* side : sidesIn(kBothWays)) side->drawn->setRange(side->span().begin - 0.5, side->span().end - 0.5);
}

/// The ranges and the ticks depend on the plot's size, and that on the ticks' labels, so it may take a few rounds.
void ChartZoom::frame() {
    constexpr int kMostRounds = 3;
    for (int round = 0; round < kMostRounds && rangedFor_ != plot_->axisRect()->size(); ++round) {
        setRanges();
        for (const auto phase : {QCPLayout::upPreparation, QCPLayout::upMargins, QCPLayout::upLayout})
            plot_->plotLayout()->update(phase);
    }
    Q_EMIT framed();
}

bool ChartZoom::showsAll() const {
    return std::ranges::all_of(sides_, [](const Side& side) { return side.span().cells().contains(side.axis.all); });
}

void ChartZoom::reset() {
    for (Side& side : sides_) side.view.reset();
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartZoom::showAll() {
    for (Side& side : sides_) side.view.showAll();
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartZoom::goTo(int64_t x, int64_t y) {
    for (const auto& [side, cell, pixels] : {std::tuple(&sides_.front(), x, 64.0), {&sides_.back(), y, 22.0}}) {
        const double half = pixelsOf(*side->drawn) / pixels / 2;
        side->view.choose(side->axis, {static_cast<double>(cell) + 0.5 - half, static_cast<double>(cell) + 0.5 + half});
    }
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartZoom::zoom(Qt::Orientations ways, double factor, std::optional<QPointF> about) {
    for (Side* side : sidesIn(ways)) {
        const Span span = side->span();
        const int64_t newest = side->axis.followed.end - 1;
        double centre = (span.begin + span.end) / 2;
        if (side->axis.followed.size() > 0 && span.cells().contains(newest)) centre = static_cast<double>(newest) + 0.5;
        if (about) centre = side->drawn->pixelToCoord(along(*side->drawn, *about)) + 0.5;
        side->view.choose(side->axis, zoomed(span, factor, centre));
    }
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartZoom::pan(QPointF pixels) {
    for (Side* side : sidesIn(kBothWays)) {
        const Span span = side->span();
        const double cells = along(*side->drawn, pixels) * span.size() / pixelsOf(*side->drawn);
        if (cells != 0) side->view.choose(side->axis, {span.begin + cells, span.end + cells});
    }
    plot_->replot(QCustomPlot::rpQueuedReplot);
}

void ChartZoom::turnWheel(const QWheelEvent& event) {
    constexpr double kCloser = 0.75;
    constexpr double kNotch = 120;
    const QRect inside = plot_->axisRect()->rect();
    Qt::Orientations ways = kBothWays;
    if (event.position().x() < inside.left()) ways = Qt::Vertical;
    if (event.position().y() > inside.bottom()) ways = Qt::Horizontal;
    if (event.modifiers().testFlag(Qt::ShiftModifier)) ways = Qt::Vertical;
    if (event.modifiers().testFlag(Qt::ControlModifier)) ways = Qt::Horizontal;
    if (event.angleDelta().y() != 0) zoom(ways, std::pow(kCloser, event.angleDelta().y() / kNotch), event.position());
    if (event.angleDelta().y() == 0) pan({-0.1 * inside.width() * event.angleDelta().x() / kNotch, 0});
}

bool ChartZoom::eventFilter(QObject* /*watched*/, QEvent* event) {
    const auto* mouse = dynamic_cast<QMouseEvent*>(event);
    switch (event->type()) {
        case QEvent::Wheel: turnWheel(dynamic_cast<QWheelEvent&>(*event)); return true;
        case QEvent::MouseButtonDblClick: reset(); break;
        case QEvent::MouseButtonPress:
        case QEvent::MouseButtonRelease:
            draggedFrom_ = mouse->buttons() == Qt::LeftButton ? std::optional(mouse->pos()) : std::nullopt;
            isDragging_ = false;
            break;
        case QEvent::MouseMove:
            if (!draggedFrom_ || mouse->buttons() != Qt::LeftButton) break;
            isDragging_ =
                isDragging_ || (mouse->pos() - *draggedFrom_).manhattanLength() >= QApplication::startDragDistance();
            if (isDragging_) pan(*std::exchange(draggedFrom_, mouse->pos()) - mouse->pos());
            break;
        default: break;
    }
    return false;
}

}  // namespace genscope::ui
