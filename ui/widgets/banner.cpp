#include "ui/widgets/banner.h"

#include <QHBoxLayout>
#include <QPainter>
#include <QPushButton>

#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

Banner::Banner() : label_(plainLabel()), buttons_(new QHBoxLayout) {
    setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Maximum);
    label_->setWordWrap(true);
    label_->setTextInteractionFlags(Qt::TextSelectableByMouse);
    label_->setMinimumWidth(100);
    auto* close = new QPushButton(tr("Close"));
    close->setShortcut(Qt::SHIFT | Qt::Key_Escape);
    connect(close, &QPushButton::clicked, this, &QWidget::hide);
    auto* layout = new QHBoxLayout(this);
    layout->setContentsMargins(10, 4, 6, 4);
    layout->addWidget(label_, 1);
    layout->addLayout(buttons_);
    layout->addWidget(close);
    hide();
}

void Banner::present(const QString& message, bool isError, const std::vector<Button>& buttons) {
    constexpr int kLongest = 1200;
    isError_ = isError;
    update();
    label_->setText(message.size() > kLongest ? message.left(kLongest) + "…" : message);
    while (QLayoutItem* item = buttons_->takeAt(0)) {
        item->widget()->hide();
        item->widget()->deleteLater();
        delete item;
    }
    for (const Button& offered : buttons) {
        auto* button = new QPushButton(menuTextOf(offered.text));
        connect(button, &QPushButton::clicked, this, [this, offered] {
            if (offered.closes) hide();
            offered.effect();
        });
        buttons_->addWidget(button);
    }
    show();
}

void Banner::paintEvent(QPaintEvent* /*event*/) {
    QPainter(this).fillRect(rect(), theme::faded(theme::colourOf(isError_ ? Ink::Wrong : Ink::Prompt), 0.75));
}

void Banner::dismissError() {
    if (isError_) hide();
}

QString Banner::message() const {
    return isHidden() ? QString() : label_->text();
}

}  // namespace genscope::ui
