#pragma once

#include <QEvent>
#include <QVBoxLayout>
#include <QWidget>

#include "ui/state/document.h"

namespace genscope::ui {

/// A part of the window that shows the document's moment. While hidden it does no work.
class Panel : public QWidget {
public:
    explicit Panel(Document& document) : document_(document), layout_(new QVBoxLayout(this)) {
        setAutoFillBackground(true);
        setBackgroundRole(QPalette::Base);
        layout_->setContentsMargins(4, 3, 4, 3);
        layout_->setSpacing(2);
        connect(&document, &Document::momentChanged, this, &Panel::refresh);
    }

    void refresh() {
        // A dock behind another's tab counts as visible, but is moved out of sight.
        if (isVisible() && window()->rect().intersects({mapTo(window(), QPoint()), size()})) refreshNow();
    }

    /// Whether it has no work of its own under way.
    virtual bool isSettled() const { return true; }

    void refreshNow() { present(document_.moment()); }

protected:
    virtual void present(const Moment& moment) = 0;

    Document& document() const { return document_; }
    QVBoxLayout& column() const { return *layout_; }

    void changeEvent(QEvent* event) override {
        if (event->type() == QEvent::PaletteChange)
            QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
        QWidget::changeEvent(event);
    }

private:
    Document& document_;
    QVBoxLayout* layout_;
};

}  // namespace genscope::ui
