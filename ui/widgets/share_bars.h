#pragma once

#include <QPainter>
#include <QStyledItemDelegate>
#include <cmath>

#include "ui/widgets/theme.h"

namespace genscope::ui {

/// Draws a cell's user data, from 0 to 1, as a bar behind its text. That of a line in bold is coloured.
class ShareBars : public QStyledItemDelegate {
public:
    using QStyledItemDelegate::QStyledItemDelegate;

    void paint(QPainter* painter, const QStyleOptionViewItem& option, const QModelIndex& index) const override {
        const double share = index.data(Qt::UserRole).toDouble();
        const bool isChosen = index.siblingAtColumn(0).data(Qt::FontRole).value<QFont>().bold();
        QRect bar = option.rect.adjusted(1, 2, -1, -2);
        bar.setWidth(std::isfinite(share) ? std::max(static_cast<int>(bar.width() * std::clamp(share, 0.0, 1.0)), 1)
                                          : 0);
        QColor colour = theme::colourOf(isChosen ? Ink::Generated : Ink::Padding);
        colour.setAlpha(110);
        painter->fillRect(bar, colour);
        QStyledItemDelegate::paint(painter, option, index);
    }
};

inline QString percentOf(double share) {
    return share > 0 && share < 0.0005 ? "<0.1%" : QString::number(100 * share, 'f', 1) + "%";
}

}  // namespace genscope::ui
