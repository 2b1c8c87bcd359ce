#include "ui/widgets/shortcut_guard.h"

#include <QAction>
#include <QApplication>
#include <QKeyEvent>
#include <QWidget>

namespace genscope::ui {

ShortcutGuard::ShortcutGuard(QObject* parent) : QObject(parent) {
    connect(qApp, &QApplication::focusChanged, this, [this](QWidget* old, QWidget* now) {
        if (old != nullptr) old->removeEventFilter(this);
        if (now != nullptr) now->installEventFilter(this);
    });
}

bool ShortcutGuard::eventFilter(QObject* watched, QEvent* event) {
    // A shortcut's key comes as a press only while its action is disabled. A list would take Alt+End for End.
    const bool isKey = event->type() == QEvent::ShortcutOverride || event->type() == QEvent::KeyPress;
    if (!isKey || QApplication::activeModalWidget() != nullptr) return false;
    const QKeyCombination key = dynamic_cast<QKeyEvent&>(*event).keyCombination();
    // A bare key, such as Escape, may mean something to the widget.
    if (!key.keyboardModifiers().testAnyFlags(Qt::ControlModifier | Qt::AltModifier)) return false;
    const QObject* top = watched;
    while (top->parent() != nullptr) top = top->parent();
    return std::ranges::any_of(top->findChildren<QAction*>(), [&](const QAction* action) {
        return action->shortcutContext() == Qt::ApplicationShortcut && action->shortcuts().contains(QKeySequence(key));
    });
}

}  // namespace genscope::ui
