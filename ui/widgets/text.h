#pragma once

#include <QLabel>
#include <QPainter>

#include "ui/state/qt_strings.h"

/// Qt reads anything that looks like HTML as HTML, and an ampersand as a shortcut. These keep users' text as it is.
namespace genscope::ui {

inline QString toolTipOf(const QString& text) {
    return "<p style='white-space:pre-wrap'>" + text.toHtmlEscaped() + "</p>";
}

inline QString menuTextOf(QString text) {
    return text.replace('&', "&&");
}

/// For a token that stands without quotes: the spaces at its ends become visible.
inline QString withSpacesMarked(QString token) {
    for (qsizetype at = 0; at < token.size() && token[at] == ' '; ++at) token[at] = u'␣';
    for (qsizetype at = token.size() - 1; at >= 0 && token[at] == ' '; --at) token[at] = u'␣';
    return token;
}

inline QLabel* plainLabel(const QString& text = {}, QWidget* parent = nullptr) {
    auto* label = new QLabel(parent);
    label->setTextFormat(Qt::PlainText);
    label->setText(text);
    return label;
}

/// A label that is cut short with an ellipsis, and so never widens its panel.
class ElidedLabel : public QLabel {
public:
    ElidedLabel() { setTextFormat(Qt::PlainText); }

protected:
    void paintEvent(QPaintEvent* /*event*/) override {
        QPainter painter(this);
        painter.setPen(palette().color(foregroundRole()));
        painter.drawText(rect(), Qt::AlignVCenter, fontMetrics().elidedText(text(), Qt::ElideRight, width()));
    }
};

}  // namespace genscope::ui
