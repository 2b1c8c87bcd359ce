#include "ui/widgets/histogram.h"

#include <QMouseEvent>
#include <QPainter>
#include <QToolTip>
#include <cmath>

#include "ui/widgets/theme.h"

namespace genscope::ui {

Histogram::Histogram() {
    setFixedSize(224, 2 * fontMetrics().height() + 4);
    setMouseTracking(true);
    setAccessibleName(tr("Histogram"));
}

void Histogram::setFigures(TensorFigures figures) {
    figures_ = std::move(figures);
    update();
}

void Histogram::paintEvent(QPaintEvent* /*event*/) {
    if (figures_.counts.empty()) return;
    QPainter painter(this);
    const double tallest = std::log1p(static_cast<double>(std::ranges::max(figures_.counts)));
    const double across = width() / static_cast<double>(figures_.counts.size());
    for (size_t bin = 0; bin < figures_.counts.size(); ++bin) {
        const double up = (height() - 1) * std::log1p(static_cast<double>(figures_.counts[bin])) / tallest;
        painter.fillRect(QRectF(across * static_cast<double>(bin), height() - 1 - up, across, up),
                         theme::colourOf(Ink::Visible));
    }
    painter.fillRect(0, height() - 1, width(), 1, theme::quietText());
    if (figures_.least >= 0 || figures_.most <= 0) return;
    const double zero = -figures_.least / (static_cast<double>(figures_.most) - figures_.least);
    painter.fillRect(QRectF(zero * width(), 0, 1, height()), palette().color(QPalette::Text));
}

void Histogram::mouseMoveEvent(QMouseEvent* event) {
    const int64_t bins = std::ssize(figures_.counts);
    if (bins == 0) return;
    const int64_t bin = std::clamp<int64_t>(event->pos().x() * bins / width(), 0, bins - 1);
    const auto edge = [&](int64_t index) {
        return QString::number(
            std::lerp(figures_.least, figures_.most, static_cast<double>(index) / static_cast<double>(bins)), 'g', 4);
    };
    QToolTip::showText(
        event->globalPosition().toPoint(),
        tr("From %1 to %2: %L3. The heights are logarithmic.").arg(edge(bin), edge(bin + 1)).arg(figures_.counts[bin]),
        this);
}

}  // namespace genscope::ui
