#include "ui/panels/output_panel.h"

#include <QFontDatabase>
#include <QHBoxLayout>
#include <QLineEdit>
#include <QPlainTextEdit>
#include <QRegularExpression>
#include <QScrollBar>
#include <QTimer>
#include <QToolButton>

#include "ui/state/qt_strings.h"

namespace genscope::ui {

OutputPanel::OutputPanel(Debugger& debugger) : debugger_(debugger), text_(new QPlainTextEdit), typed_(new QLineEdit) {
    constexpr int kMostLines = 5000;
    constexpr int kMillisecondsBetweenLooks = 50;
    text_->setReadOnly(true);
    text_->setUndoRedoEnabled(false);
    text_->setFrameShape(QFrame::NoFrame);
    text_->setMaximumBlockCount(kMostLines);
    text_->setFont(QFontDatabase::systemFont(QFontDatabase::FixedFont));
    text_->setPlaceholderText(tr("What a script prints appears here. Start one with File ▸ Debug a Script."));
    text_->setMinimumHeight(2 * fontMetrics().height());
    typed_->setObjectName("programInput");
    typed_->setPlaceholderText(tr("Type a line for the program to read"));
    auto* end = new QToolButton;
    end->setText(tr("End Input"));
    end->setToolTip(tr("As Ctrl+D does in a terminal"));
    auto* line = new QHBoxLayout;
    line->addWidget(typed_, 1);
    line->addWidget(end);
    auto* layout = new QVBoxLayout(this);
    layout->setContentsMargins(0, 0, 0, 0);
    layout->setSpacing(0);
    layout->addWidget(text_, 1);
    layout->addLayout(line);
    setEnabled(false);

    auto* timer = new QTimer(this);
    timer->setInterval(kMillisecondsBetweenLooks);
    connect(timer, &QTimer::timeout, this, &OutputPanel::takeOutput);
    connect(typed_, &QLineEdit::returnPressed, this, &OutputPanel::send);
    connect(end, &QToolButton::clicked, this, [this] { console_->endInput(); });
    connect(&debugger, &Debugger::changed, this, [this, timer] {
        if (std::exchange(console_, debugger_.console()) != debugger_.console()) {
            text_->clear();
            decoder_.resetState();
            setEnabled(console_ != nullptr);
            console_ ? timer->start() : timer->stop();
            if (console_) text_->setPlaceholderText(tr("The program has printed nothing yet."));
        }
        if (console_) takeOutput();
    });
}

void OutputPanel::takeOutput() {
    if (const std::string bytes = console_->takeOutput(); !bytes.empty()) append(decoder_(QByteArrayView(bytes)));
}

void OutputPanel::append(QString text) {
    static const QRegularExpression kColoursAndMoves(R"(\x1b\[[0-9;?]*[A-Za-z])");
    constexpr int kLongestLine = 4000;  // laying out a longer one again at each look would hold the window up
    QScrollBar* bar = text_->verticalScrollBar();
    const bool wasAtEnd = bar->value() == bar->maximum();
    QTextCursor cursor(text_->document());
    cursor.movePosition(QTextCursor::End);
    cursor.beginEditBlock();
    const QStringList parts = text.remove(kColoursAndMoves).split('\r');
    for (qsizetype index = 0; index < parts.size(); ++index) {
        overwrites_ = overwrites_ || index > 0;
        if (parts[index].isEmpty()) continue;
        // A progress bar draws itself over its own line.
        if (std::exchange(overwrites_, false) && !parts[index].startsWith('\n'))
            cursor.movePosition(QTextCursor::StartOfBlock, QTextCursor::KeepAnchor);
        for (qsizetype at = 0; at < parts[index].size(); at += kLongestLine) {
            if (!cursor.hasSelection() && cursor.positionInBlock() >= kLongestLine) cursor.insertBlock();
            cursor.insertText(shownLines(parts[index].mid(at, kLongestLine).toStdString()));
        }
    }
    cursor.endEditBlock();
    if (wasAtEnd) bar->setValue(bar->maximum());
}

void OutputPanel::send() {
    const QString line = typed_->text() + "\n";
    takeOutput();
    append(console_->type(line.toStdString()) ? line : tr("[The program takes no more input.]\n"));
    typed_->clear();
}

}  // namespace genscope::ui
