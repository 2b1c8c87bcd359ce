#pragma once

#include <QHeaderView>
#include <QPainter>
#include <QTreeWidget>

#include "ui/widgets/text.h"

namespace genscope::ui {

/// A list with columns, which says a sentence when it is empty.
class Table : public QTreeWidget {
public:
    explicit Table(const QStringList& headings, int stretched = 0) {
        setHeaderLabels(headings);
        setFrameShape(QFrame::NoFrame);
        setRootIsDecorated(false);
        setUniformRowHeights(true);
        setAllColumnsShowFocus(true);
        header()->setStretchLastSection(false);
        header()->setSectionResizeMode(QHeaderView::ResizeToContents);
        header()->setSectionResizeMode(stretched, QHeaderView::Stretch);
    }

    void setWhyEmpty(const QString& sentence) {
        whyEmpty_ = sentence;
        viewport()->update();
    }

    /// Each cell's tooltip is its whole text, which may be cut short on screen.
    static void fill(QTreeWidgetItem* item, const QStringList& cells) {
        for (int cell = 0; cell < cells.size(); ++cell) {
            item->setText(cell, cells[cell]);
            item->setToolTip(cell, cells[cell].isEmpty() ? QString() : toolTipOf(cells[cell]));
        }
    }

    QTreeWidgetItem* add(const QStringList& cells, QTreeWidgetItem* parent = nullptr) {
        auto* item = new QTreeWidgetItem(parent != nullptr ? parent : invisibleRootItem());
        fill(item, cells);
        return item;
    }

    QSize minimumSizeHint() const override { return {120, 40}; }

protected:
    void paintEvent(QPaintEvent* event) override {
        QTreeWidget::paintEvent(event);
        if (topLevelItemCount() > 0) return;
        QPainter painter(viewport());
        painter.setPen(palette().color(QPalette::PlaceholderText));
        painter.drawText(viewport()->rect().adjusted(6, 0, -6, 0), Qt::AlignCenter | Qt::TextWordWrap, whyEmpty_);
    }

private:
    QString whyEmpty_;
};

}  // namespace genscope::ui
