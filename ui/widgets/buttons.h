#pragma once

#include <QToolButton>
#include <functional>

namespace genscope::ui {

/// `name` is for the tests, and for tools that drive a window.
inline QToolButton* buttonFor(const char* name, const QString& text, const QString& help,
                              const std::function<void()>& effect = {}) {
    auto* button = new QToolButton;
    button->setObjectName(name);
    button->setText(text);
    button->setToolTip(help);
    if (effect) QObject::connect(button, &QToolButton::clicked, button, effect);
    return button;
}

}  // namespace genscope::ui
