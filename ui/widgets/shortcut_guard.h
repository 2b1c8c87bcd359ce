#pragma once

#include <QObject>

namespace genscope::ui {

/// Lets the application's shortcuts work while a field has the focus. Qt's fields claim some of the same keys, such as
/// Ctrl+E and Ctrl+D, as second bindings for what End and Delete do.
class ShortcutGuard : public QObject {
public:
    explicit ShortcutGuard(QObject* parent);

protected:
    bool eventFilter(QObject* watched, QEvent* event) override;
};

}  // namespace genscope::ui
