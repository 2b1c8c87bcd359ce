#pragma once

#include "core/charts/chart.h"
#include "ui/widgets/plot_library.h"

namespace genscope::ui {

/// Labels one of a plot's axes with a chart's ticks.
class CellTicker : public QCPAxisTicker {
public:
    CellTicker(const Axis& axis, const QCPAxis& drawn) : axis_(axis), drawn_(drawn) {}

    void generate(const QCPRange& range, const QLocale& locale, QChar formatChar, int precision, QVector<double>& ticks,
                  QVector<double>* subTicks, QVector<QString>* labels) override;

private:
    const Axis& axis_;
    const QCPAxis& drawn_;
};

}  // namespace genscope::ui
