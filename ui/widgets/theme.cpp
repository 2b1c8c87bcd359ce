#include "ui/widgets/theme.h"

#include <QApplication>
#include <QIconEngine>
#include <QPainter>
#include <QProxyStyle>
#include <QStyleOption>
#include <QToolTip>

#include "core/charts/colours.h"

namespace genscope::ui::theme {
namespace {

void drawGlyph(QPainter& painter, Glyph glyph, const QColor& colour) {
    painter.setPen(QPen(colour, 1.6, Qt::SolidLine, Qt::RoundCap, Qt::RoundJoin));
    const auto line = [&](std::initializer_list<QPointF> points) { painter.drawPolyline(QPolygonF(QList(points))); };
    const auto solid = [&](std::initializer_list<QPointF> points) {
        painter.setBrush(colour);
        painter.drawPolygon(QPolygonF(QList(points)));
    };
    switch (glyph) {
        case Glyph::Open: line({{2, 13}, {2, 3}, {6, 3}, {8, 5}, {14, 5}, {14, 13}, {2, 13}}); break;
        case Glyph::Back:
            solid({{12, 4}, {12, 12}, {6.5, 8}});
            line({{3.5, 3.5}, {3.5, 12.5}});
            break;
        case Glyph::Step:
            solid({{4, 4}, {4, 12}, {9.5, 8}});
            line({{12.5, 3.5}, {12.5, 12.5}});
            break;
        case Glyph::StepIn:
            line({{8, 2}, {8, 9.5}});
            line({{4.8, 6.5}, {8, 9.7}, {11.2, 6.5}});
            line({{4, 13.5}, {12, 13.5}});
            break;
        case Glyph::Run: solid({{4.5, 3}, {4.5, 13}, {12.5, 8}}); break;
        case Glyph::Pause:
            solid({{4, 3.5}, {6, 3.5}, {6, 12.5}, {4, 12.5}});
            solid({{10, 3.5}, {12, 3.5}, {12, 12.5}, {10, 12.5}});
            break;
        case Glyph::Reset:
            painter.drawArc(QRectF(3, 3, 10, 10), 150 * 16, -300 * 16);
            line({{3, 2.2}, {3.4, 5.8}, {7, 5.4}});
            break;
        case Glyph::Export:
            line({{3, 10}, {3, 13.5}, {13, 13.5}, {13, 10}});
            line({{8, 10}, {8, 2.5}});
            line({{5, 5.5}, {8, 2.5}, {11, 5.5}});
            break;
        case Glyph::Options:
            for (const QPointF knob : {QPointF(5.5, 4), QPointF(10.5, 8), QPointF(6.5, 12)}) {
                line({{2.5, knob.y()}, {13.5, knob.y()}});
                painter.drawEllipse(knob, 1.1, 1.1);
            }
            break;
        case Glyph::Logo:
            for (int query = 0; query < 4; ++query) {
                for (int key = 0; key <= query; ++key) {
                    const Ink ink = key < query ? Ink::Visible : key == 0 ? Ink::Embedding : Ink::Generated;
                    painter.fillRect(QRectF(0.5 + 3.9 * key, 0.5 + 3.9 * query, 3.3, 3.3), colourOf(ink));
                }
            }
            break;
    }
}

/// Drawn when asked for, so that it is sharp at any scale and follows the palette.
class GlyphEngine : public QIconEngine {
public:
    explicit GlyphEngine(Glyph glyph) : glyph_(glyph) {}

    QIconEngine* clone() const override { return new GlyphEngine(glyph_); }

    void paint(QPainter* painter, const QRect& rect, QIcon::Mode mode, QIcon::State /*state*/) override {
        painter->save();
        painter->setRenderHint(QPainter::Antialiasing);
        painter->translate(rect.topLeft());
        painter->scale(rect.width() / 16.0, rect.height() / 16.0);
        drawGlyph(*painter, glyph_,
                  QApplication::palette().color(mode == QIcon::Disabled ? QPalette::Disabled : QPalette::Active,
                                                QPalette::ButtonText));
        painter->restore();
    }

    QPixmap pixmap(const QSize& size, QIcon::Mode mode, QIcon::State state) override {
        QPixmap picture(size);
        picture.fill(Qt::transparent);
        QPainter painter(&picture);
        paint(&painter, picture.rect(), mode, state);
        return picture;
    }

private:
    Glyph glyph_;
};

/// Fusion draws its outlines darker than the window, which loses them on a dark panel.
class OutlinedStyle : public QProxyStyle {
public:
    OutlinedStyle() : QProxyStyle("Fusion") {}

    void drawPrimitive(PrimitiveElement element, const QStyleOption* option, QPainter* painter,
                       const QWidget* widget) const override {
        QProxyStyle::drawPrimitive(element, option, painter, widget);
        if (!isDark() || (element != PE_IndicatorCheckBox && element != PE_FrameLineEdit)) return;
        painter->save();
        painter->setPen(faded(quietText(), 0.4));
        painter->setBrush(Qt::NoBrush);
        painter->drawRect(option->rect.adjusted(0, 0, -1, -1));
        painter->restore();
    }
};

}  // namespace

void apply(Mode mode) {
    const bool dark = mode == Mode::Dark;
    const auto pick = [dark](QRgb inLight, QRgb inDark) { return QColor(dark ? inDark : inLight); };
    QPalette palette(pick(0xF1F2F4, 0x33373D), pick(0xEEF0F3, 0x2A2D32));
    palette.setColor(QPalette::Base, pick(0xFFFFFF, 0x1C1E22));
    palette.setColor(QPalette::AlternateBase, pick(0xF6F7F9, 0x23262B));
    palette.setColor(QPalette::ToolTipBase, pick(0xFFFFFF, 0x33373D));
    palette.setColor(QPalette::Highlight, pick(0xCFE3F5, 0x2F4F6E));
    palette.setColor(QPalette::Link, pick(0x0062A0, 0x6FBFF0));
    palette.setColor(QPalette::PlaceholderText, pick(0x69707A, 0x9AA1AB));
    for (const auto role : {QPalette::WindowText, QPalette::Text, QPalette::ButtonText, QPalette::ToolTipText,
                            QPalette::HighlightedText}) {
        palette.setColor(role, pick(0x1B1F24, 0xE4E7EB));
        palette.setColor(QPalette::Disabled, role, pick(0x9CA2AB, 0x737983));
    }
    if (dynamic_cast<OutlinedStyle*>(QApplication::style()) == nullptr) QApplication::setStyle(new OutlinedStyle);
    QApplication::setPalette(palette);
    QToolTip::setPalette(palette);
}

bool isDark() {
    return QApplication::palette().color(QPalette::Base).lightness() < 128;
}

QColor colourOf(Ink ink) {
    const auto colour = genscope::colourOf(ink, isDark());
    return colour ? QColor(*colour) : QApplication::palette().color(QPalette::Text);
}

QColor faded(const QColor& colour, double share) {
    const QColor base = QApplication::palette().color(QPalette::Base);
    const auto mix = [share](int from, int to) { return static_cast<int>(from + (to - from) * share); };
    return {mix(colour.red(), base.red()), mix(colour.green(), base.green()), mix(colour.blue(), base.blue())};
}

QColor textOn(const QColor& background) {
    return qGray(background.rgb()) > 125 ? QColor(0x14171A) : QColor(Qt::white);
}

QColor quietText() {
    return QApplication::palette().color(QPalette::PlaceholderText);
}

QIcon icon(Glyph glyph) {
    return QIcon(new GlyphEngine(glyph));
}

QIcon swatch(Ink ink) {
    QPixmap picture(32, 32);
    picture.fill(Qt::transparent);
    QPainter(&picture).fillRect(6, 6, 20, 20, colourOf(ink));
    return picture;
}

}  // namespace genscope::ui::theme
