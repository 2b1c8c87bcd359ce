#include "ui/panels/timeline_panel.h"

#include <QAbstractItemView>
#include <QComboBox>
#include <QMouseEvent>
#include <QPainter>
#include <QSpinBox>
#include <numeric>

#include "core/trace/describe.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

constexpr int kMargin = 10;

QString summaryOf(const Moment& moment) {
    if (const auto& batch = moment.all().record; moment.whole && !moment.record) {
        return QObject::tr("Step %1 fed %2. %3")
            .arg(batch->step)
            .arg(shown(describeFed(*batch)), shown(moment.whyNoStep));
    }
    if (!moment.record) return shown(moment.whyNoStep);
    const StepRecord& step = *moment.record;
    QString text = QObject::tr("Step %1 of %2 fed %3")
                       .arg(step.step)
                       .arg(moment.all().trace->steps().size() - 1)
                       .arg(shown(describeFed(step)));
    if (moment.request) text += QObject::tr(" to request %1").arg(*moment.request);
    const int64_t chosen = step.chosen[moment.row];
    if (chosen != kNoToken)
        text += QObject::tr(" and chose \"%1\"").arg(QString::fromStdString(moment.tokenText(chosen, step.model)));
    if (chosen != kNoToken && step.rows > 1) text += QObject::tr(" for row %1").arg(moment.row);
    text += step.failed         ? QObject::tr(" and failed.")
            : step.seconds >= 1 ? QObject::tr(" in %1\u00a0s.").arg(step.seconds, 0, 'f', 1)
                                : QObject::tr(" in %1\u00a0ms.").arg(1e3 * step.seconds, 0, 'f', 1);
    if (!step.fault.empty()) text += QObject::tr(" Fault: %1.").arg(shown(step.fault));
    for (const std::string& edit : step.edits) text += QObject::tr(" Edit: %1.").arg(shown(edit));
    return text;
}

}  // namespace

Timeline::Timeline() {
    setOrientation(Qt::Horizontal);
    setFocusPolicy(Qt::StrongFocus);
    setRange(-1, -1);
    setAccessibleName(tr("Timeline"));
    setToolTip(tr("The steps. Click or drag to go to one. ✖ marks a failed step, and ▼ where a rule first fired."));
}

double Timeline::spacing() const {
    constexpr double kWidest = 22;
    return std::min(kWidest, (width() - 2.0 * kMargin) / std::max(maximum() - minimum(), 1));
}

int Timeline::xOf(int64_t step) const {
    return kMargin + static_cast<int>(std::lround(static_cast<double>(step - minimum()) * spacing()));
}

void Timeline::present(const Moment& moment) {
    const Range steps = moment.trace ? moment.trace->steps().numbers() : Range();
    const bool isSameTrace = moment.trace == moment_.trace;
    if (!isSameTrace) notable_.clear();
    for (int64_t step = isSameTrace ? maximum() + 1 : steps.begin; step < steps.end; ++step) {
        const StepOutline& outline = moment.trace->steps()[step];
        if (outline.failed || outline.listed() > 1) notable_.push_back(step);
    }
    moment_ = moment;
    const QSignalBlocker quiet(this);
    setRange(static_cast<int>(steps.begin) - 1, static_cast<int>(steps.end) - 1);
    if (moment.record || !isSliderDown()) setValue(static_cast<int>(moment.step()));
    update();
}

void Timeline::mouseMoveEvent(QMouseEvent* event) {
    setValue(static_cast<int>(std::lround((event->position().x() - kMargin) / spacing())) + minimum());
}

/// Among too many steps for a dot each, only the notable ones keep theirs.
std::vector<int64_t> Timeline::stepsToMark(bool isCrowded) const {
    if (isCrowded) return notable_;
    std::vector<int64_t> all(maximum() - minimum());
    std::iota(all.begin(), all.end(), minimum() + 1);
    return all;
}

void Timeline::paintEvent(QPaintEvent* /*event*/) {
    QPainter painter(this);
    painter.setRenderHint(QPainter::Antialiasing);
    const double y = height() - 10;
    const QColor wrong = theme::colourOf(Ink::Wrong);
    painter.setPen(QPen(theme::colourOf(Ink::Held), 3));
    painter.drawLine(QPointF(xOf(minimum()), y), QPointF(xOf(maximum()), y));
    painter.drawLine(QPointF(xOf(minimum()), y - 3), QPointF(xOf(minimum()), y + 3));
    for (const Finding& finding : moment_.verdict->findings) {
        const QColor colour = isError(finding) ? wrong : theme::colourOf(Ink::Embedding);
        const double x = xOf(finding.step);
        painter.setPen(QPen(colour, 3));
        painter.drawLine(QPointF(x, y), QPointF(xOf(finding.lastStep), y));
        painter.setPen(Qt::NoPen);
        painter.setBrush(colour);
        if (finding.follows.empty()) painter.drawPolygon(QPolygonF({{x - 4, y - 14}, {x + 4, y - 14}, {x, y - 7}}));
    }
    int lastCross = -1;
    int lastDot = -1;
    const bool isCrowded = spacing() < 5;
    for (const int64_t step : stepsToMark(isCrowded)) {
        const StepOutline& outline = moment_.trace->steps()[step];
        if (isCrowded && !outline.failed && std::exchange(lastDot, xOf(step)) == xOf(step)) continue;
        const QPointF at(xOf(step), y);
        if (!outline.failed) {
            const bool feeds = outline.listed() > 0 && moment_.row < outline.rows;
            const double radius = isCrowded ? 2.5 : std::min(3.5, 0.4 * spacing());
            painter.setPen(Qt::NoPen);
            painter.setBrush(
                theme::colourOf(feeds ? inkOf(outline.originAt(moment_.row, outline.fed - 1)) : Ink::Padding));
            painter.drawEllipse(at, radius, radius);
        } else if (std::exchange(lastCross, xOf(step)) != xOf(step)) {
            painter.setPen(QPen(wrong, 2.5));
            painter.drawLines(
                {QLineF(at - QPointF(4, 4), at + QPointF(4, 4)), QLineF(at - QPointF(4, -4), at + QPointF(4, -4))});
        }
    }
    painter.setBrush(Qt::NoBrush);
    painter.setPen(QPen(palette().color(QPalette::Link), hasFocus() ? 2.5 : 1.5));
    painter.drawEllipse(QPointF(xOf(value()), y), 7, 7);
}

TimelinePanel::TimelinePanel(Document& document)
    : Panel(document),
      timeline_(new Timeline),
      summary_(plainLabel()),
      branches_(new QComboBox),
      request_(new QSpinBox) {
    summary_->setWordWrap(true);
    summary_->setAlignment(Qt::AlignTop);
    summary_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Ignored);
    summary_->setMinimumHeight(fontMetrics().height());
    branches_->setToolTip(tr("Continuing from an earlier step starts a branch, and keeps the old one"));
    branches_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
    branches_->setMinimumContentsLength(12);
    branches_->setObjectName("branches");
    branches_->hide();
    request_->setObjectName("request");
    request_->setPrefix(tr("request "));
    request_->setToolTip(tr("The other views show only this request"));
    request_->setKeyboardTracking(false);
    request_->hide();
    auto* line = new QHBoxLayout;
    line->addWidget(timeline_, 1);
    line->addWidget(branches_);
    column().addLayout(line);
    column().addWidget(request_, 0, Qt::AlignLeft);
    column().addWidget(summary_, 1);
    connect(timeline_, &Timeline::valueChanged, &document, &Document::selectStep);
    connect(request_, &QSpinBox::valueChanged, &document.selection(), &Selection::setRequest);
    connect(branches_, &QComboBox::activated, this,
            [this] { Q_EMIT branchPicked(branches_->currentData().toLongLong()); });
}

void TimelinePanel::present(const Moment& moment) {
    timeline_->present(moment.all());
    request_->setVisible(moment.request.has_value());
    if (moment.request && (request_->value() != *moment.request || !request_->hasFocus())) {
        const QSignalBlocker quiet(request_);
        request_->setMaximum(static_cast<int>(std::max(moment.occupancy->lastRequest(), *moment.request)));
        request_->setValue(static_cast<int>(*moment.request));
    }
    summary_->setText(summaryOf(moment));
    summary_->setToolTip(toolTipOf(summary_->text()));
    if (!moment.trace) return;
    const auto& branches = moment.trace->branches();
    branches_->setVisible(branches.size() > 1);
    while (branches_->count() > std::ssize(branches)) branches_->removeItem(0);
    for (int index = 0; index < std::ssize(branches); ++index) {
        const Branch& branch = branches[index];
        if (index == branches_->count()) branches_->addItem({});
        branches_->setItemText(index, QString::number(branch.id) + ": " + shown(branch.label));
        branches_->setItemData(index, toolTipOf(shown(describeBranch(branch))), Qt::ToolTipRole);
        branches_->setItemData(index, static_cast<qlonglong>(branch.id));
        if (branch.id == moment.trace->branch()) branches_->setCurrentIndex(index);
    }
    branches_->view()->setMinimumWidth(branches_->view()->sizeHintForColumn(0) + 20);
}

}  // namespace genscope::ui
