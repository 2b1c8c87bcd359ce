#include "ui/widgets/heat_map.h"

#include "core/charts/colours.h"
#include "ui/widgets/chart_zoom.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

QCPColorGradient gradientFor(bool isSigned) {
    const std::vector<std::uint32_t> stops = heatStops(isSigned);
    QCPColorGradient gradient;
    gradient.clearColorStops();
    for (int stop = 0; stop < std::ssize(stops); ++stop)
        gradient.setColorStopAt(stop / static_cast<double>(stops.size() - 1), stops[stop]);
    return gradient;
}

}  // namespace

HeatMap::HeatMap(QCustomPlot* plot, const Chart& chart)
    : QObject(plot), plot_(plot), chart_(chart), bar_(new QCPColorScale(plot)) {
    bar_->setBarWidth(8);
    bar_->setRangeDrag(false);
    bar_->setRangeZoom(false);
    plot_->plotLayout()->setColumnSpacing(0);
    auto* margins = new QCPMarginGroup(plot_);
    plot_->axisRect()->setMarginGroup(QCP::msTop | QCP::msBottom, margins);
    bar_->setMarginGroup(QCP::msTop | QCP::msBottom, margins);
}

void HeatMap::update() {
    pooledFor_.reset();
    pooled_ = {};
    const bool hasHeat = !chart_.heat.values.values.empty();
    bar_->setVisible(hasHeat);
    QCPLayoutGrid* grid = plot_->plotLayout();
    if (hasHeat && bar_->layout() == nullptr) grid->addElement(0, 1, bar_);
    if (!hasHeat && bar_->layout() != nullptr && grid->take(bar_)) grid->simplify();
    if (!hasHeat) return;

    scale_ = scaleOf(chart_.heat);
    QCPColorGradient gradient = gradientFor(scale_.isSigned());
    for (size_t level = 0; level < colours_.size(); ++level)
        colours_[level] = gradient.color(static_cast<double>(level), {0, static_cast<double>(colours_.size() - 1)});
    bar_->setDataScaleType(scale_.isLogarithmic ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
    bar_->axis()->setTicker(scale_.isLogarithmic ? QSharedPointer<QCPAxisTicker>(new QCPAxisTickerLog)
                                                 : QSharedPointer<QCPAxisTicker>::create());
    bar_->axis()->ticker()->setTickCount(3);
    bar_->axis()->setNumberPrecision(3);
    bar_->setDataRange({scale_.least, scale_.most});
    bar_->setGradient(gradient);
    bar_->setLabel(shown(chart_.heat.label));
}

QRgb HeatMap::colourOf(float value) const {
    return std::isnan(value)
               ? 0
               : colours_.at(std::lround(scale_.shareOf(value) * static_cast<double>(colours_.size() - 1)));
}

void HeatMap::fit() {
    const std::tuple view{cellsOf(*plot_->xAxis), cellsOf(*plot_->yAxis), plot_->axisRect()->size()};
    if (std::exchange(pooledFor_, view) == view) return;
    const auto& [columns, lines, size] = view;
    pooled_ = PooledHeat(chart_, columns, lines, size.width(), size.height());
    const FloatArray& heat = pooled_.values();
    if (heat.values.empty()) return;
    picture_ =
        QImage(static_cast<int>(heat.shape[1]), static_cast<int>(heat.shape[0]), QImage::Format_ARGB32_Premultiplied);
    std::ranges::transform(heat.values, reinterpret_cast<QRgb*>(picture_.bits()),
                           [this](float value) { return colourOf(value); });
}

void HeatMap::draw(QPainter& painter) const {
    if (pooled_.values().values.empty()) return;
    const auto corner = [this](int64_t x, int64_t y) {
        return QPointF(plot_->xAxis->coordToPixel(static_cast<double>(x) - 0.5),
                       plot_->yAxis->coordToPixel(static_cast<double>(y) - 0.5));
    };
    painter.drawImage(QRectF(corner(pooled_.columns().begin, pooled_.lines().begin),
                             corner(pooled_.columns().end, pooled_.lines().end)),
                      picture_);
}

std::optional<QColor> HeatMap::colourAt(int64_t x, int64_t y) const {
    const float value = pooled_.valueAt(x, y);
    return std::isnan(value) ? std::nullopt : std::optional(QColor(colourOf(value)));
}

}  // namespace genscope::ui
