#include "ui/widgets/cell_ticker.h"

#include "core/charts/ticks.h"
#include "ui/state/qt_strings.h"
#include "ui/widgets/chart_zoom.h"

namespace genscope::ui {

void CellTicker::generate(const QCPRange& range, const QLocale& /*locale*/, QChar /*formatChar*/, int /*precision*/,
                          QVector<double>& ticks, QVector<double>* subTicks, QVector<QString>* labels) {
    const bool isAcross = drawn_.orientation() == Qt::Horizontal;
    const QFontMetrics metrics(drawn_.tickLabelFont());
    const auto roomFor = [&](const std::string& text) -> double {
        return isAcross ? metrics.horizontalAdvance(QString::fromStdString(text)) + 3
                        : metrics.ascent() + (axis_.tokensIn ? 1 : 0);
    };
    // A cell that is mostly out of sight would have its tick beyond the axis.
    const Range cells{static_cast<int64_t>(std::ceil(range.lower)), static_cast<int64_t>(std::floor(range.upper)) + 1};
    ticks.clear();
    if (subTicks != nullptr) subTicks->clear();
    QVector<QString> words;
    for (const Tick& tick : ticksOf(axis_, {cells, pixelsOf(drawn_) / range.size(), roomFor})) {
        ticks << static_cast<double>(tick.cell);
        // The tokens' line is kept while it is blank, so that zooming does not resize the plot.
        words << (isAcross && axis_.tokensIn ? shown(tick.label) + "\n" + shown(tick.token) : shown(tick.onOneLine()));
    }
    if (labels != nullptr) *labels = words;
}

}  // namespace genscope::ui
