#include "ui/panels/source_panel.h"

#include <QFileInfo>
#include <QFontDatabase>
#include <QPlainTextEdit>
#include <QTextBlock>
#include <QToolButton>

#include "ui/widgets/buttons.h"
#include "ui/widgets/highlighter.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

SourcePanel::SourcePanel(Debugger& debugger)
    : Panel(debugger.document()),
      debugger_(debugger),
      place_(plainLabel()),
      enter_(buttonFor("stepInAtLine", tr("Show Tensor"), tr("Step in to what the line with the cursor computed"),
                       [this] {
                           const int number =
                               text_->blockCount() > 1 ? text_->textCursor().blockNumber() + 1 : line_.number;
                           Q_EMIT linePicked({.file = pathOf(line_.file), .line = number});
                       })),
      edit_(new QToolButton),
      text_(new QPlainTextEdit),
      highlighter_(new Highlighter(text_->document())) {
    place_->setObjectName("sourcePlace");
    place_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    edit_->setObjectName("openInEditor");
    edit_->setText(tr("Open in Editor"));
    edit_->setAutoRaise(true);
    edit_->setToolTip(tr("Fix it, save it, and press Restart (Ctrl+R)"));
    enter_->setAutoRaise(true);
    text_->setReadOnly(true);
    text_->setTextInteractionFlags(Qt::TextSelectableByMouse | Qt::TextSelectableByKeyboard);
    text_->setFrameShape(QFrame::NoFrame);
    text_->setLineWrapMode(QPlainTextEdit::NoWrap);
    text_->setFont(QFontDatabase::systemFont(QFontDatabase::FixedFont));
    text_->setMinimumHeight(2 * fontMetrics().height());
    text_->setPlaceholderText(tr("When you debug a script, or step into a layer, the line appears here."));
    auto* top = new QHBoxLayout;
    top->addWidget(place_, 1);
    top->addWidget(enter_);
    top->addWidget(edit_);
    column().setContentsMargins(4, 0, 0, 0);
    column().setSpacing(0);
    column().addLayout(top);
    column().addWidget(text_, 1);
    connect(&fetcher_, &Worker::finished, this, [this] {
        loaded_.reset();
        refreshNow();
    });
    connect(&document(), &Document::findingSelected, this, [this](const Finding& finding) {
        atFault_ = finding.places.empty() ? std::nullopt : std::optional(finding.places.front());
    });
    connect(edit_, &QToolButton::clicked, this, [this] {
        if (openInEditor(line_)) return;
        Q_EMIT failed(tr("No editor could be started. Name one in GENSCOPE_EDITOR, such as: code -g {file}:{line}"));
    });
}

/// A host's file is empty until it has come.
QString SourcePanel::readFile(const Path& trace) {
    const auto host = debugger_.hosts().remote();
    if (!host || line_.isEngines) return readFromThisMachine(line_);
    const std::pair key(trace, line_.file);
    if (fetched_.contains(key) || fetcher_.isBusy()) return fetched_.contains(key) ? fetched_.at(key) : QString();
    std::erase_if(fetched_, [&](const auto& each) { return each.first.first != trace; });
    fetched_[key] = {};
    fetcher_.start({}, [this, host, key](const Progress& progress) -> Worker::Completion {
        return [this, key, text = QString::fromStdString(host->sourceOf(pathOf(key.second), progress)).remove('\r')] {
            fetched_[key] = text;
        };
    });
    return {};
}

void SourcePanel::load(const Moment& moment) {
    const auto read = [&] { return readFile(moment.trace->path()); };
    QString whole = line_.number > 0 ? textAround(line_, moment.trace->session(), read) : QString();
    if (line_.number == 0 && moment.trace && !moment.record)
        whole = QString::fromStdString(moment.trace->session().script);
    const bool isAlone = whole.isEmpty() && line_.number > 0;
    QStringList lines = isAlone ? QStringList{line_.text} : whole.isEmpty() ? QStringList() : whole.split('\n');
    const int first = isAlone ? line_.number : 1;
    const auto digits = static_cast<int>(QString::number(first + lines.size()).size());
    for (int index = 0; index < lines.size(); ++index)
        lines[index] =
            QString::number(first + index).rightJustified(digits) + "  " + shownLines(lines[index].toStdString());
    highlighter_->setPython(!line_.isEngines);
    if (const QString text = lines.join('\n'); text != text_->toPlainText()) text_->setPlainText(text);
    text_->setTextCursor(QTextCursor(text_->document()->findBlockByNumber(std::max(line_.number - first, 0))));
    text_->centerCursor();
    const QString name = shown(QFileInfo(line_.file).fileName().toStdString());
    const auto& chosen = document().selection().line();
    const QString role = !chosen ? tr("called the model") : tr("in %1").arg(shown(chosen->function));
    place_->setText(
        line_.number == 0   ? QString()
        : fetcher_.isBusy() ? tr("%1, line %2").arg(name).arg(line_.number)
        : isAlone ? tr("%1, line %2. The file is missing or has changed since the run.").arg(name).arg(line_.number)
                  : tr("%1, line %2, %3").arg(name, QString::number(line_.number), role));
    place_->setToolTip(line_.number == 0 ? QString() : toolTipOf(line_.file));
    edit_->setEnabled(!debugger_.host()->isRemote() && canEdit(line_));
    enter_->setEnabled(line_.number > 0);
}

void SourcePanel::present(const Moment& moment) {
    const auto& chosen = document().selection().line();
    line_ = chosen ? shownLineOf(*chosen) : shownLineOf(moment.record ? moment.record->source : "");
    const std::pair wanted(moment.trace ? moment.trace->path() : Path(), line_);
    if (std::exchange(loaded_, wanted) != wanted) load(moment);
    if (std::exchange(wasDark_, theme::isDark()) != theme::isDark()) highlighter_->rehighlight();
    QList<QTextEdit::ExtraSelection> marks;
    if (line_.number > 0 && moment.record) {
        const bool isAtFault =
            chosen ? chosen == atFault_ : std::ranges::any_of(moment.verdict->findings, [&](const Finding& finding) {
                return covers(finding, moment.step());
            });
        const int block = text_->blockCount() > 1 ? line_.number - 1 : 0;
        marks.push_back({QTextCursor(text_->document()->findBlockByNumber(block)), {}});
        marks[0].format.setBackground(theme::faded(theme::colourOf(isAtFault ? Ink::Wrong : Ink::Generated), 0.7));
        marks[0].format.setProperty(QTextFormat::FullWidthSelection, true);
    }
    text_->setExtraSelections(marks);
}

void SourcePanel::resizeEvent(QResizeEvent* event) {
    Panel::resizeEvent(event);
    text_->centerCursor();
}

}  // namespace genscope::ui
