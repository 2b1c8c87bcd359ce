#include "ui/panels/timeline_panel.h"

#include <QAbstractItemView>
#include <QComboBox>
#include <QSpinBox>

#include "core/trace/describe.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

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
    if (const auto note = moment.all().notes->find(step.step);
        note != moment.all().notes->end() && !note->second.empty())
        text.prepend("⚑ " + shown(note->second) + "  ");
    for (const std::string& edit : step.edits) text += QObject::tr(" Edit: %1.").arg(shown(edit));
    return text;
}

}  // namespace

TimelinePanel::TimelinePanel(Document& document)
    : Panel(document),
      timeline_(new Timeline),
      summary_(new ElidedLabel),
      branches_(new QComboBox),
      request_(new QSpinBox) {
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
    line->addWidget(summary_, 1);
    line->addWidget(request_);
    line->addWidget(branches_);
    column().addWidget(timeline_, 1);
    column().addLayout(line);
    connect(timeline_, &Timeline::valueChanged, &document, &Document::selectStep);
    connect(request_, &QSpinBox::valueChanged, &document.selection(), &Selection::setRequest);
    connect(branches_, &QComboBox::activated, this,
            [this] { Q_EMIT branchPicked(branches_->currentData().toLongLong()); });
}

void TimelinePanel::present(const Moment& moment) {
    timeline_->present(moment);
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
