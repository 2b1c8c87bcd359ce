#include "ui/widgets/chart_painter.h"

#include <array>

#include "core/charts/colours.h"
#include "ui/widgets/chart_zoom.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

constexpr double kFarPixels = 1e5;
constexpr double kSmallestRuledCell = 5;

double cellPixels(const QCPAxis& axis) {
    return std::abs(axis.coordToPixel(1) - axis.coordToPixel(0));
}

Range visibleCells(const QCPAxis& axis, Range all) {
    const Range cells = cellsOf(axis);
    return {std::max(all.begin, cells.begin), std::min(all.end, cells.end)};
}

/// From cells to pixels, without a call into the axis for each.
struct Scale {
    double origin;
    double perCell;

    explicit Scale(const QCPAxis& axis) : origin(axis.coordToPixel(-0.5)), perCell(axis.coordToPixel(0.5) - origin) {}
    int at(int64_t edge) const {
        return static_cast<int>(
            std::floor(std::clamp(origin + perCell * static_cast<double>(edge), -kFarPixels, kFarPixels) + 0.5));
    }
};

QRect rectOf(const Patch& patch, const Scale& x, const Scale& y, const QRect& plot) {
    // Cells that are less than a pixel get one, which must not lie just beyond the plot.
    const auto extent = [](const Scale& scale, Range cells, int limit) {
        const int begin = scale.at(cells.begin);
        const int size = scale.at(cells.end) - begin;
        return std::pair(size == 0 && begin == limit ? begin - 1 : begin, std::max(size, 1));
    };
    const auto [left, width] = extent(x, patch.x, plot.right() + 1);
    if (patch.y.size() == 0) return {left, plot.top(), width, plot.height()};
    const auto [top, height] = extent(y, patch.y, plot.bottom() + 1);
    return {left, top, width, height};
}

void drawArrow(QPainter& painter, QPointF from, QPointF to) {
    painter.drawLine(from, to);
    const QLineF back = QLineF(to, from).unitVector();
    const QPointF along(back.dx(), back.dy());
    const QPointF across(-along.y(), along.x());
    painter.drawPolygon(QPolygonF({to, to + 5 * along + 2.2 * across, to + 5 * along - 2.2 * across}));
}

}  // namespace

ChartPainter::ChartPainter(QCustomPlot* plot, const Chart& chart, const HeatMap& heat, const std::vector<Patch>& lit)
    : QCPLayerable(plot, "main"), chart_(chart), heat_(heat), lit_(lit) {}

QRect ChartPainter::clipRect() const {
    return mParentPlot->axisRect()->rect();
}

void ChartPainter::applyDefaultAntialiasingHint(QCPPainter* painter) const {
    painter->setAntialiasing(false);
}

QRect ChartPainter::pixelsOf(const Patch& patch) const {
    return rectOf(patch, Scale(*mParentPlot->xAxis), Scale(*mParentPlot->yAxis), clipRect());
}

void ChartPainter::drawPatches(QPainter& painter) const {
    std::array<std::array<QColor, 2>, kInkCount> colours;
    for (size_t ink = 0; ink < kInkCount; ++ink) {
        const QColor colour = theme::colourOf(static_cast<Ink>(ink));
        colours[ink] = {colour, theme::faded(colour, 0.5)};
    }
    const Scale x(*mParentPlot->xAxis);
    const Scale y(*mParentPlot->yAxis);
    const QRect plot = clipRect();
    std::array<QRect, kInkCount> last;
    std::vector<std::pair<QRect, QColor>> wrong;
    for (const Patch& patch : chart_.patches) {
        const auto ink = static_cast<size_t>(patch.ink);
        const QRect rect = rectOf(patch, x, y, plot) & plot;
        if (patch.ink == Ink::Expected || rect.isEmpty() || std::exchange(last[ink], rect) == rect) continue;
        if (leastPixelsOf(patch.ink) > 1) wrong.emplace_back(rect, colours[ink][patch.faded ? 1 : 0]);
        painter.fillRect(
            rect, patch.ink == Ink::Request ? QColor(tintColour(patch.tint)) : colours[ink][patch.faded ? 1 : 0]);
    }
    // Again, and wider, since their neighbours may have covered them.
    const int least = leastPixelsOf(Ink::Wrong);
    for (auto [rect, colour] : wrong) {
        if (rect.width() >= least && rect.height() >= least) continue;
        rect.setSize(rect.size().expandedTo({least, least}));
        rect.moveTo(std::min(rect.left(), plot.right() + 1 - rect.width()),
                    std::min(rect.top(), plot.bottom() + 1 - rect.height()));
        painter.fillRect(rect, colour);
    }
}

void ChartPainter::drawCells(QPainter& painter) const {
    const QCPAxis& xAxis = *mParentPlot->xAxis;
    const QCPAxis& yAxis = *mParentPlot->yAxis;
    const Range columns = visibleCells(xAxis, chart_.x.all);
    const Range lines = visibleCells(yAxis, chart_.y.all);
    const Scale x(xAxis);
    const Scale y(yAxis);
    const QRect plot = clipRect();
    const QColor base = mParentPlot->palette().color(QPalette::Base);
    for (int64_t column = columns.begin; column <= columns.end && cellPixels(xAxis) >= kSmallestRuledCell; ++column) {
        painter.fillRect(x.at(column), plot.top(), 1, plot.height(), base);
    }
    for (int64_t line = lines.begin; line <= lines.end && cellPixels(yAxis) >= kSmallestRuledCell; ++line) {
        painter.fillRect(plot.left(), y.at(line), plot.width(), 1, base);
    }
    constexpr double kSmallestText = 8;
    if (!chart_.cellText || cellPixels(yAxis) < kSmallestText || cellPixels(xAxis) < kSmallestText) return;
    QFont font = mParentPlot->font();
    font.setPixelSize(
        static_cast<int>(std::clamp(std::min(cellPixels(yAxis) - 1, 0.7 * cellPixels(xAxis)), kSmallestText, 11.0)));
    painter.setFont(font);
    Chart inView;
    std::ranges::copy_if(chart_.patches, std::back_inserter(inView.patches),
                         [&](const Patch& patch) { return patch.y.begin < lines.end && patch.y.end > lines.begin; });
    for (int64_t line = lines.begin; line < lines.end; ++line) {
        for (int64_t column = columns.begin; column < columns.end; ++column) {
            QString text = shown(chart_.cellText(column, line));
            // A cut word still says something, where a cut number would mislead.
            if (!chart_.heat.values.values.empty())
                text = painter.fontMetrics().elidedText(withSpacesMarked(text), Qt::ElideRight,
                                                        static_cast<int>(cellPixels(xAxis)) - 6);
            const QRect cell = rectOf({only(column), only(line)}, x, y, plot).adjusted(1, 1, 0, 0);
            if (text.isEmpty() ||
                painter.fontMetrics().horizontalAdvance(text) > cellPixels(xAxis) - (text.size() > 3 ? 4 : 0))
                continue;
            const auto patch = std::find_if(inView.patches.rbegin(), inView.patches.rend(), [&](const Patch& other) {
                return other.ink != Ink::Expected && other.x.contains(column) && other.y.contains(line);
            });
            QColor behind = base;
            if (patch != inView.patches.rend())
                behind = patch->ink == Ink::Request ? QColor(tintColour(patch->tint))
                                                    : theme::faded(theme::colourOf(patch->ink), patch->faded ? 0.5 : 0);
            painter.setPen(theme::textOn(heat_.colourAt(column, line).value_or(behind)));
            painter.drawText(cell, Qt::AlignCenter | Qt::TextDontClip, text);
        }
    }
}

void ChartPainter::drawMarks(QPainter& painter) const {
    const QColor text = mParentPlot->palette().color(QPalette::Text);
    QColor tint = mParentPlot->palette().color(QPalette::Link);
    painter.setBrush(Qt::NoBrush);
    for (const Patch& patch : chart_.selected) {
        // The tint would be lost on heat, and on a column of attention's blue.
        const bool isBold = !chart_.heat.values.values.empty() || (patch.x.size() == 1 && chart_.series.empty());
        painter.setPen(isBold ? QPen(text, 2) : QPen(tint, 1));
        painter.drawRect(pixelsOf(patch) & clipRect().adjusted(0, 0, -1, -1));
    }
    painter.setPen(QPen(text, 1, Qt::DashLine));
    for (const Patch& patch : chart_.patches) {
        if (patch.ink == Ink::Expected && patch.x.size() > 0)
            painter.drawRect(pixelsOf(patch) & clipRect().adjusted(-2, -2, 2, 2));
    }
    tint.setAlpha(70);
    for (const Patch& patch : lit_) painter.fillRect(pixelsOf(patch), tint);

    painter.setRenderHint(QPainter::Antialiasing);
    painter.setPen(QPen(text, 1));
    painter.setBrush(text);
    const auto point = [&](double x, double y) {
        return QPointF(mParentPlot->xAxis->coordToPixel(x), mParentPlot->yAxis->coordToPixel(y));
    };
    for (const Arrow& arrow : chart_.arrows)
        drawArrow(painter, point(arrow.fromX, arrow.fromY), point(arrow.toX, arrow.toY));
    QFont font = mParentPlot->font();
    font.setPixelSize(static_cast<int>(std::clamp(cellPixels(*mParentPlot->yAxis), 8.0, 12.0)));
    painter.setFont(font);
    for (const Caption& caption : chart_.captions) {
        QRect place = pixelsOf({chart_.x.all, only(caption.y)});
        place.setLeft(clipRect().left() + 3);
        place.setRight(clipRect().right());
        const QString words = painter.fontMetrics().elidedText(shown(caption.text), Qt::ElideRight, place.width());
        constexpr int kFlags = Qt::AlignLeft | Qt::AlignVCenter | Qt::TextDontClip;
        painter.fillRect(painter.boundingRect(place, kFlags, words) & place,
                         mParentPlot->palette().color(QPalette::Base));
        painter.drawText(place, kFlags, words);
    }
    painter.setRenderHint(QPainter::Antialiasing, false);
}

/// Like a scroll bar, along an axis of which only a part is in view.
void ChartPainter::drawExtent(QPainter& painter) const {
    constexpr int kThickness = 3;
    constexpr int kShortest = 8;
    const QRect plot = clipRect();
    painter.setClipping(false);
    for (const auto& [drawn, all] : {std::pair(mParentPlot->xAxis, chart_.x.all), {mParentPlot->yAxis, chart_.y.all}}) {
        const Range seen = visibleCells(*drawn, all);
        if (seen == all || all.size() == 0) continue;
        const bool isAcross = drawn->orientation() == Qt::Horizontal;
        const int room = isAcross ? plot.width() : plot.height();
        const int length = std::max(static_cast<int>(room * seen.size() / all.size()), kShortest);
        const auto offset = static_cast<int>((room - length) * (seen.begin - all.begin) / (all.size() - seen.size()));
        const auto bar = [&](int from, int size) {
            return isAcross ? QRect(plot.left() + from, plot.top() - kThickness - 1, size, kThickness)
                            : QRect(plot.right() + 3, plot.top() + from, kThickness, size);
        };
        painter.fillRect(bar(0, room), theme::faded(theme::quietText(), 0.85));
        painter.fillRect(bar(offset, length), theme::quietText());
    }
}

void ChartPainter::draw(QCPPainter* painter) {
    heat_.draw(*painter);
    drawPatches(*painter);
    if (chart_.series.empty()) drawCells(*painter);
    drawMarks(*painter);
    drawExtent(*painter);
}

}  // namespace genscope::ui
