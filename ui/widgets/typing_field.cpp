#include "ui/widgets/typing_field.h"

#include <QAbstractTextDocumentLayout>
#include <QKeyEvent>

namespace genscope::ui {

TypingField::TypingField() {
    setTabChangesFocus(true);
    // A file that is dropped here is for the window.
    setAcceptDrops(false);
    setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Fixed);
    document()->setDocumentMargin(3);
    connect(document()->documentLayout(), &QAbstractTextDocumentLayout::documentSizeChanged, this,
            &QWidget::updateGeometry);
}

QString TypingField::text() const {
    return document()->toRawText().replace(QChar::ParagraphSeparator, '\n');
}

QSize TypingField::sizeHint() const {
    constexpr int kMostLines = 5;
    constexpr int kLeastWidth = 60;
    // This layout measures its height in lines.
    const int lines = std::clamp(static_cast<int>(document()->size().height()), 1, kMostLines);
    const int margin = static_cast<int>(document()->documentMargin()) + frameWidth();
    return {kLeastWidth, lines * fontMetrics().lineSpacing() + 2 * margin + 2};
}

bool TypingField::event(QEvent* event) {
    // Once it is empty, Undo is for the window.
    const auto* key = event->type() == QEvent::ShortcutOverride ? dynamic_cast<QKeyEvent*>(event) : nullptr;
    const bool undoes = key != nullptr && (key->matches(QKeySequence::Undo) || key->matches(QKeySequence::Redo));
    return !(undoes && document()->isEmpty()) && QPlainTextEdit::event(event);
}

void TypingField::keyPressEvent(QKeyEvent* event) {
    if (event->key() != Qt::Key_Return && event->key() != Qt::Key_Enter) return QPlainTextEdit::keyPressEvent(event);
    if (!event->modifiers().testFlag(Qt::ShiftModifier)) return Q_EMIT submitted();
    insertPlainText("\n");
    ensureCursorVisible();
}

}  // namespace genscope::ui
