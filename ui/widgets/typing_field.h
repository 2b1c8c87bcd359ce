#pragma once

#include <QPlainTextEdit>

namespace genscope::ui {

/// A field that Enter submits, and that grows by a line for each Shift+Enter.
class TypingField : public QPlainTextEdit {
    Q_OBJECT

public:
    TypingField();

    /// Exactly as typed: `toPlainText` would turn a no-break space into a plain one.
    QString text() const;
    QSize sizeHint() const override;
    QSize minimumSizeHint() const override { return sizeHint(); }

Q_SIGNALS:
    void submitted();

protected:
    bool event(QEvent* event) override;
    void keyPressEvent(QKeyEvent* event) override;
};

}  // namespace genscope::ui
