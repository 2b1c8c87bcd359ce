#include "ui/panels/token_strip.h"

#include <QApplication>
#include <QClipboard>
#include <QHelpEvent>
#include <QPainter>
#include <QScrollBar>
#include <QStringDecoder>
#include <QToolTip>

#include "core/trace/describe.h"
#include "ui/widgets/share_bars.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

namespace {

/// The step whose logits it was chosen from. Nothing for a token that was given.
std::optional<int64_t> chooserOf(const Chip& chip) {
    if (chip.origin != Origin::Generated) return std::nullopt;
    return chip.status == Chip::Status::Fed ? chip.step - 1 : chip.step;
}

}  // namespace

TokenStrip::TokenStrip(Document& document) : document_(document) {
    setFrameShape(QFrame::NoFrame);
    viewport()->setMouseTracking(true);
    viewport()->setCursor(Qt::IBeamCursor);
    setContextMenuPolicy(Qt::ActionsContextMenu);
    addAction(tr("Copy the Text"), QKeySequence::Copy, this, [this] {
        QApplication::clipboard()->setText(selectedText());
    })->setShortcutContext(Qt::WidgetShortcut);
    addAction(tr("Select All the Text"), QKeySequence::SelectAll, this, [this] {
        selected_ = {{0, 0}, {SIZE_MAX, 0}};
        viewport()->update();
    })->setShortcutContext(Qt::WidgetShortcut);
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

std::pair<int, bool> TokenStrip::measure(const Paragraph& paragraph, const Chip& chip) const {
    const auto anew = [&] {
        const QString label = labelOf(paragraph, chip);
        return std::pair(fontMetrics().horizontalAdvance(label) + 5, label.endsWith("\\n"));
    };
    const bool isToken = chip.id != kNoToken && inkOf(chip.origin) != Ink::Padding && paragraph.model == 0;
    if (!isToken) return anew();
    const auto [known, isNew] = widths_.try_emplace(chip.id);
    return isNew ? known->second = anew() : known->second;
}

void TokenStrip::wrap() {
    lines_.clear();
    const int room = viewport()->width() - indent();
    for (size_t index = 0; index < flow_.paragraphs().size(); ++index) {
        const Paragraph& paragraph = flow_.paragraphs()[index];
        int used = room;
        for (size_t chip = 0; chip < paragraph.chips.size(); ++chip) {
            const auto [width, endsLine] = measure(paragraph, paragraph.chips[chip]);
            if (used + width > room) {
                lines_.push_back({index, chip, chip});
                used = 0;
            }
            used = endsLine ? room : used + width;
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
    if (found) reveal(*found);
}

void TokenStrip::reveal(int line) {
    QScrollBar& bar = *verticalScrollBar();
    bar.setValue(std::clamp(bar.value(), line - bar.pageStep() + 1, line));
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
    if (startsOver) selected_.reset();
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
        rect.setWidth(measure(paragraph, paragraph.chips[chip]).first);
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
    const QColor ink = colourOf(paragraph, chip);
    const bool isMeasured = colouring_ != Colouring::Origin;
    const At at = placeOf(paragraph, chip);
    const bool isTaken = selected_ && selected_->first <= at && at <= selected_->second;
    const bool isLater = chip.step > moment_.step();
    const bool isFed = chip.status == Chip::Status::Fed;
    const bool isSelected = isFed && chip.step == moment_.step() && paragraph.row == moment_.row;
    const bool isLit = isFed && chip.slot == document_.selection().slot() && paragraph.row == moment_.row;
    const QRectF box = QRectF(rect).adjusted(0.5, 1.5, -1.5, -1.5);
    painter.setBrush(isTaken      ? palette().link()
                     : isMeasured ? QBrush(theme::faded(ink, 0.25))
                     : isFed      ? QBrush(theme::faded(ink, isLit     ? 0.1
                                                             : isLater ? 0.9
                                                                       : 0.6))
                                  : QBrush());
    painter.setPen(isMarked(paragraph, chip) ? QPen(theme::colourOf(Ink::Wrong), 2.5)
                   : isSelected              ? QPen(palette().color(QPalette::Link), 1.5)
                   : isFed                   ? QPen(Qt::NoPen)
                                             : QPen(theme::colourOf(inkOf(chip.origin)), 1, Qt::DashLine));
    painter.drawRoundedRect(box, 3, 3);
    const bool isDropped = chip.status == Chip::Status::Dropped;
    QFont style = font();
    style.setStrikeOut(isDropped);
    painter.setFont(style);
    painter.setPen(isTaken                                 ? palette().color(QPalette::Base)
                   : (isLater && !isMeasured) || isDropped ? theme::quietText()
                                                           : palette().color(QPalette::Text));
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

void TokenStrip::setColouring(Colouring colouring) {
    colouring_ = colouring;
    viewport()->update();
}

QColor TokenStrip::colourOf(const Paragraph& paragraph, const Chip& chip) const {
    constexpr double kMostBits = 3;
    if (colouring_ == Colouring::Origin) return theme::colourOf(inkOf(chip.origin));
    const auto chooser = chooserOf(chip);
    const Prediction made = chooser ? moment_.runIndex->predictionAt(*chooser, paragraph.row) : Prediction();
    const double doubt = colouring_ == Colouring::Probability ? 1 - made.probability : made.entropy / kMostBits;
    if (std::isnan(doubt)) return theme::faded(theme::colourOf(Ink::Padding), 0.5);
    return theme::faded(theme::colourOf(Ink::Wrong), 1 - std::clamp(doubt, 0.0, 1.0));
}

QString TokenStrip::describe(const Paragraph& paragraph, const Chip& chip) const {
    constexpr size_t kMostListed = 5;
    const QString status = chip.status == Chip::Status::Fed
                               ? tr("fed at step %1, into slot %2").arg(chip.step).arg(chip.slot)
                           : chip.status == Chip::Status::Next
                               ? tr("chosen at step %1; the next step feeds it").arg(chip.step)
                               : tr("from step %1, but never fed, or cropped from the cache").arg(chip.step);
    QString text =
        (chip.id == kNoToken ? nameOf(chip.origin) : tr("%1 token %2").arg(nameOf(chip.origin)).arg(chip.id)) + ", " +
        status;
    const auto chooser = chooserOf(chip);
    if (!chooser || !moment_.trace->steps().numbers().contains(*chooser)) return text;
    const auto step = moment_.trace->recordOrStandIn(*chooser);
    if (paragraph.row >= std::ssize(step->rowRecords)) return text;
    const TopK& top = step->rowRecords[paragraph.row].top;
    for (size_t rank = 0; rank < top.ids.size(); ++rank) {
        if (rank >= kMostListed && top.ids[rank] != chip.id) continue;
        text += QString("\n%1  %2%3")
                    .arg(percentOf(top.probabilities[rank]).rightJustified(6, QChar(0x2007)),
                         withSpacesMarked(QString::fromStdString(moment_.tokenText(top.ids[rank], paragraph.model))),
                         top.ids[rank] == chip.id ? "  ◂" : "");
    }
    return text;
}

std::string TokenStrip::textOf(const Paragraph& paragraph, const Chip& chip) const {
    if (chip.status == Chip::Status::Dropped || inkOf(chip.origin) == Ink::Padding) return "";
    const auto piece = chip.id == kNoToken ? std::nullopt : moment_.trace->piece(paragraph.model, chip.id);
    return piece ? *piece : labelOf(paragraph, chip).toStdString() + " ";
}

TokenStrip::At TokenStrip::placeOf(const Paragraph& paragraph, const Chip& chip) const {
    return {&paragraph - flow_.paragraphs().data(), &chip - paragraph.chips.data()};
}

QString TokenStrip::selectedText() const {
    std::string text;
    for (const Paragraph& paragraph : flow_.paragraphs()) {
        if (!text.empty() && (!selected_ || At(&paragraph - flow_.paragraphs().data(), 0) <= selected_->second))
            text += '\n';
        for (const Chip& chip : paragraph.chips) {
            const At at = placeOf(paragraph, chip);
            if (!selected_ || (selected_->first <= at && at <= selected_->second)) text += textOf(paragraph, chip);
        }
    }
    return QString::fromStdString(text);
}

std::pair<int, int> TokenStrip::find(const QString& text, bool movesOn) {
    std::vector<std::pair<At, At>> found;
    for (size_t index = 0; index < flow_.paragraphs().size() && !text.isEmpty(); ++index) {
        const Paragraph& paragraph = flow_.paragraphs()[index];
        QStringDecoder decoder(QStringDecoder::Utf8);  // a character may span tokens
        QString whole;
        std::vector<qsizetype> ends;
        for (const Chip& chip : paragraph.chips)
            ends.push_back((whole += decoder(QByteArray::fromStdString(textOf(paragraph, chip)))).size());
        const auto chipAt = [&](qsizetype letter) {
            return At(index, std::ranges::upper_bound(ends, letter) - ends.begin());
        };
        for (qsizetype at = 0; (at = whole.indexOf(text, at, Qt::CaseInsensitive)) >= 0; at += text.size()) {
            if (found.empty() || found.back().first != chipAt(at))
                found.emplace_back(chipAt(at), chipAt(at + text.size() - 1));
        }
    }
    auto next = std::ranges::find_if(found, [&](const auto& each) {
        return !selected_ || (movesOn ? each.first > selected_->first : each.first >= selected_->first);
    });
    if (next == found.end()) next = found.begin();
    selected_ = found.empty() ? std::nullopt : std::optional(*next);
    viewport()->update();
    if (found.empty()) return {0, 0};
    const auto line = std::ranges::upper_bound(lines_, next->first, {},
                                               [](const Line& each) { return At(each.paragraph, each.firstChip); });
    reveal(static_cast<int>(line - lines_.begin()) - 1);
    return {static_cast<int>(next - found.begin()) + 1, static_cast<int>(found.size())};
}

std::optional<TokenStrip::At> TokenStrip::nearestTo(QPoint point) const {
    const int line =
        verticalScrollBar()->value() + static_cast<int>(std::floor(point.y() / static_cast<double>(lineHeight())));
    std::optional<At> nearest;
    visit(std::clamp(line, 0, std::max(static_cast<int>(lines_.size()) - 1, 0)),
          [&](const Paragraph& paragraph, const Chip& chip, const QRect& rect) {
              if (!nearest || rect.left() <= point.x()) nearest = placeOf(paragraph, chip);
          });
    return nearest;
}

bool TokenStrip::viewportEvent(QEvent* event) {
    const QEvent::Type type = event->type();
    if (type == QEvent::Leave) document_.selection().pointAt(std::nullopt);
    const auto* mouse = dynamic_cast<QMouseEvent*>(event);
    if (mouse == nullptr && type != QEvent::ToolTip) return QAbstractScrollArea::viewportEvent(event);
    const QPoint point = mouse != nullptr ? mouse->pos() : dynamic_cast<QHelpEvent*>(event)->pos();
    const bool isHeld = mouse != nullptr && mouse->buttons() == Qt::LeftButton;
    if (isHeld && type != QEvent::MouseMove) {
        anchor_ = nearestTo(point);
        selected_.reset();
    } else if (const auto at = isHeld ? nearestTo(point) : std::nullopt;
               at && anchor_ && (at != anchor_ || selected_)) {
        selected_ = std::minmax(*anchor_, *at);
        reveal(verticalScrollBar()->value() +
               static_cast<int>(std::floor(point.y() / static_cast<double>(lineHeight()))));
    }
    if (isHeld) viewport()->update();
    std::optional<int64_t> slot;
    visit(verticalScrollBar()->value() + point.y() / lineHeight(), [&](const Paragraph& paragraph, const Chip& chip,
                                                                       const QRect& rect) {
        if (!rect.contains(point)) return;
        if (chip.status == Chip::Status::Fed) slot = chip.slot;
        if (type == QEvent::MouseButtonRelease && mouse->button() == Qt::LeftButton && !selected_) {
            document_.selectStep(chip.step);
            document_.selection().setRow(paragraph.row);
        }
        if (type == QEvent::ToolTip)
            QToolTip::showText(viewport()->mapToGlobal(point), toolTipOf(describe(paragraph, chip)), viewport(), rect);
    });
    document_.selection().pointAt(slot);
    return true;
}

}  // namespace genscope::ui
