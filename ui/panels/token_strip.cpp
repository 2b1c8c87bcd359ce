#include "ui/panels/token_strip.h"

#include <QHelpEvent>
#include <QPainter>
#include <QScrollBar>
#include <QToolTip>

#include "core/trace/describe.h"
#include "ui/widgets/legend.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

TokenPanel::TokenPanel(Document& document) : Panel(document), strip_(new TokenStrip(document)) {
    auto* legend = new Legend;
    legend->setInks({Ink::Prompt, Ink::Embedding, Ink::Generated, Ink::Padding});
    legend->setFixedWidth(2 * legend->fontMetrics().horizontalAdvance("■ embedding "));
    auto* line = new QHBoxLayout;
    line->addWidget(strip_, 1);
    line->addWidget(legend, 0, Qt::AlignTop);
    column().addLayout(line);
}

TokenStrip::TokenStrip(Document& document) : document_(document) {
    setFrameShape(QFrame::NoFrame);
    viewport()->setMouseTracking(true);
    connect(&document.selection(), &Selection::pointed, viewport(), qOverload<>(&QWidget::update));
    connect(&document, &Document::findingSelected, this, [this](const Finding& finding) {
        const auto mark = std::ranges::find_if(finding.marks, [](const Mark& each) { return each.slot.has_value(); });
        marked_ = mark == finding.marks.end() ? std::nullopt : std::optional(*mark);
        revealSelection();
        viewport()->update();
    });
}

QString TokenStrip::labelOf(const Paragraph& paragraph, const Chip& chip) const {
    if (chip.origin == Origin::Padding || chip.origin == Origin::Filler) return "pad";
    if (chip.origin == Origin::Embedding && chip.id == kNoToken) return QString("E%1").arg(chip.embeddingRow);
    return QString::fromStdString(moment_.tokenText(chip.id, paragraph.model));
}

int TokenStrip::indent() const {
    return flow_.paragraphs().size() > 1 ? fontMetrics().horizontalAdvance("row 00 ") : 0;
}

int TokenStrip::widthOf(const Paragraph& paragraph, const Chip& chip) const {
    const auto measure = [&] { return fontMetrics().horizontalAdvance(labelOf(paragraph, chip)) + 5; };
    const bool isToken = chip.id != kNoToken && inkOf(chip.origin) != Ink::Padding && paragraph.model == 0;
    if (!isToken) return measure();
    const auto [known, isNew] = widths_.try_emplace(chip.id);
    return isNew ? known->second = measure() : known->second;
}

void TokenStrip::wrap() {
    lines_.clear();
    const int room = viewport()->width() - indent();
    for (size_t index = 0; index < flow_.paragraphs().size(); ++index) {
        const Paragraph& paragraph = flow_.paragraphs()[index];
        int used = room;
        for (size_t chip = 0; chip < paragraph.chips.size(); ++chip) {
            const int width = widthOf(paragraph, paragraph.chips[chip]);
            if (used + width > room) {
                lines_.push_back({index, chip, chip});
                used = 0;
            }
            used += width;
            ++lines_.back().endChip;
        }
    }
    const int inSight = std::max(viewport()->height() / lineHeight(), 1);
    verticalScrollBar()->setPageStep(inSight);
    verticalScrollBar()->setRange(0, std::max(static_cast<int>(lines_.size()) - inSight, 0));
}

bool TokenStrip::isMarked(const Paragraph& paragraph, const Chip& chip) const {
    return marked_ && chip.step == marked_->step && chip.slot == marked_->slot && paragraph.row == marked_->row &&
           chip.status != Chip::Status::Next;
}

/// The marked token, or else the last that the selected step fed.
void TokenStrip::revealSelection() {
    std::optional<int> found;
    for (int line = static_cast<int>(lines_.size()) - 1; line >= 0; --line) {
        const Paragraph& paragraph = flow_.paragraphs()[lines_[line].paragraph];
        const auto chips = std::span(paragraph.chips).first(lines_[line].endChip).subspan(lines_[line].firstChip);
        if (paragraph.row != moment_.row || chips.front().step > moment_.step()) continue;
        const bool holdsMark = std::ranges::any_of(chips, [&](const Chip& chip) { return isMarked(paragraph, chip); });
        if (!found || holdsMark) found = line;
        if (!marked_ || holdsMark || chips.front().step < moment_.step()) break;
    }
    QScrollBar& bar = *verticalScrollBar();
    if (found) bar.setValue(std::clamp(bar.value(), *found - bar.pageStep() + 1, *found));
}

void TokenStrip::present(const Moment& moment) {
    const bool isOther = moment.trace != moment_.trace;
    const bool moved = isOther || moment.step() != moment_.step() || moment.row != moment_.row;
    // A beam's row holds another history at each step, so beams are shown as they stood at the selected one.
    const int64_t all = moment.trace ? std::ssize(moment.trace->steps()) : 0;
    const int64_t steps = moment.runIndex->hasReorders() && moment.record ? moment.step() + 1 : all;
    const bool startsOver = isOther || steps < flow_.stepsAdded() ||
                            moment.runIndex->irregularSteps() != moment_.runIndex->irregularSteps();
    moment_ = moment;
    if (startsOver) flow_ = {};
    if (isOther) widths_.clear();
    if (marked_ && moment.record && marked_->step != moment.step()) marked_.reset();
    if (startsOver || flow_.stepsAdded() < steps) {
        for (int64_t step = std::max(flow_.stepsAdded(), steps > 0 ? moment.trace->steps().first() : 0); step < steps;
             ++step)
            flow_.add(moment.trace->steps()[step], *moment.runIndex);
        wrap();
    }
    if (moved) revealSelection();
    viewport()->update();
}

void TokenStrip::visit(int line, const Visitor& visitor) const {
    if (line < 0 || line >= std::ssize(lines_)) return;
    const Paragraph& paragraph = flow_.paragraphs()[lines_[line].paragraph];
    QRect rect(indent(), (line - verticalScrollBar()->value()) * lineHeight(), 0, lineHeight());
    for (size_t chip = lines_[line].firstChip; chip < lines_[line].endChip; ++chip) {
        rect.setWidth(widthOf(paragraph, paragraph.chips[chip]));
        visitor(paragraph, paragraph.chips[chip], rect);
        rect.translate(rect.width(), 0);
    }
}

QPoint TokenStrip::pointOf(size_t paragraph, size_t chip) const {
    QPoint point;
    for (int line = 0; line < std::ssize(lines_); ++line) {
        visit(line, [&](const Paragraph&, const Chip& met, const QRect& rect) {
            if (&met == &flow_.paragraphs()[paragraph].chips[chip]) point = rect.center();
        });
    }
    return point;
}

void TokenStrip::drawChip(QPainter& painter, const Paragraph& paragraph, const Chip& chip, const QRect& rect) const {
    const QColor ink = theme::colourOf(inkOf(chip.origin));
    const bool isLater = chip.step > moment_.step();
    const bool isFed = chip.status == Chip::Status::Fed;
    const bool isSelected = isFed && chip.step == moment_.step() && paragraph.row == moment_.row;
    const bool isLit = isFed && chip.slot == document_.selection().slot() && paragraph.row == moment_.row;
    const QRectF box = QRectF(rect).adjusted(0.5, 1.5, -1.5, -1.5);
    painter.setBrush(isFed ? QBrush(theme::faded(ink, isLit ? 0.1 : isLater ? 0.9 : 0.6)) : QBrush());
    painter.setPen(isMarked(paragraph, chip) ? QPen(theme::colourOf(Ink::Wrong), 2.5)
                   : isSelected              ? QPen(palette().color(QPalette::Link), 1.5)
                   : isFed                   ? QPen(Qt::NoPen)
                                             : QPen(ink, 1, Qt::DashLine));
    painter.drawRoundedRect(box, 3, 3);
    const bool isDropped = chip.status == Chip::Status::Dropped;
    QFont style = font();
    style.setStrikeOut(isDropped);
    painter.setFont(style);
    painter.setPen(isLater || isDropped ? theme::quietText() : palette().color(QPalette::Text));
    painter.drawText(box, Qt::AlignCenter | Qt::TextDontClip | Qt::TextIncludeTrailingSpaces, labelOf(paragraph, chip));
}

void TokenStrip::paintEvent(QPaintEvent* /*event*/) {
    QPainter painter(viewport());
    painter.setRenderHint(QPainter::Antialiasing);
    painter.setPen(theme::quietText());
    if (lines_.empty())
        painter.drawText(viewport()->rect(), Qt::AlignCenter, tr("What each step feeds and chooses will appear here."));
    const int first = verticalScrollBar()->value();
    for (int line = first; line < first + verticalScrollBar()->pageStep() && line < std::ssize(lines_); ++line) {
        if (indent() > 0 && (lines_[line].firstChip == 0 || line == first)) {
            painter.setFont(font());
            painter.setPen(theme::quietText());
            painter.drawText(QRect(0, (line - first) * lineHeight(), indent(), lineHeight()), Qt::AlignVCenter,
                             tr("row %1").arg(flow_.paragraphs()[lines_[line].paragraph].row));
        }
        visit(line, [&](const Paragraph& paragraph, const Chip& chip, const QRect& rect) {
            drawChip(painter, paragraph, chip, rect);
        });
    }
}

void TokenStrip::resizeEvent(QResizeEvent* /*event*/) {
    wrap();
    revealSelection();
}

bool TokenStrip::viewportEvent(QEvent* event) {
    const QEvent::Type type = event->type();
    if (type == QEvent::Leave) document_.selection().pointAt(std::nullopt);
    if (type != QEvent::MouseMove && type != QEvent::MouseButtonPress && type != QEvent::ToolTip)
        return QAbstractScrollArea::viewportEvent(event);
    const QPoint point =
        type == QEvent::ToolTip ? dynamic_cast<QHelpEvent*>(event)->pos() : dynamic_cast<QMouseEvent*>(event)->pos();
    std::optional<int64_t> slot;
    visit(verticalScrollBar()->value() + point.y() / lineHeight(),
          [&](const Paragraph& paragraph, const Chip& chip, const QRect& rect) {
              if (!rect.contains(point)) return;
              if (chip.status == Chip::Status::Fed) slot = chip.slot;
              if (type == QEvent::MouseButtonPress) {
                  document_.selectStep(chip.step);
                  document_.selection().setRow(paragraph.row);
              }
              if (type != QEvent::ToolTip) return;
              const QString status = chip.status == Chip::Status::Fed
                                         ? tr("fed at step %1, into slot %2").arg(chip.step).arg(chip.slot)
                                     : chip.status == Chip::Status::Next
                                         ? tr("chosen at step %1; the next step feeds it").arg(chip.step)
                                         : tr("from step %1, but never fed, or cropped from the cache").arg(chip.step);
              const QString what =
                  chip.id == kNoToken ? nameOf(chip.origin) : tr("%1 token %2").arg(nameOf(chip.origin)).arg(chip.id);
              QToolTip::showText(viewport()->mapToGlobal(point), toolTipOf(what + ", " + status), viewport(), rect);
          });
    document_.selection().pointAt(slot);
    return true;
}

}  // namespace genscope::ui
