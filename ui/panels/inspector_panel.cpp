#include "ui/panels/inspector_panel.h"

#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

constexpr size_t kMostListed = 500;

QString changeOf(const InputRecord& input, const StepRecord* before) {
    if (input.wasChanged()) return QObject::tr("changed by this step");
    if (before == nullptr) return {};
    const InputRecord* old = nullptr;
    for (const InputRecord& other : before->inputs) {
        if (other.path == input.path && (old == nullptr || other.device == input.device)) old = &other;
    }
    if (old == nullptr) return QObject::tr("new");
    QStringList were;
    if (old->shape != input.shape) were << shown(formatShape(old->shape));
    if (old->dtype != input.dtype) were << shown(old->dtype);
    if (old->device != input.device) were << QObject::tr("on %1").arg(shown(old->device));
    if (!were.isEmpty()) return QObject::tr("was %1").arg(were.join(", "));
    return !old->before || !input.before ? QString()
           : old->before == input.before ? QObject::tr("same values")
                                         : QObject::tr("other values");
}

}  // namespace

InspectorPanel::InspectorPanel(Document& document)
    : Panel(document),
      table_(new Table({tr("input"), tr("shape"), tr("dtype"), tr("device"), tr("since the step before")}, 4)) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_);
    table_->headerItem()->setToolTip(2, tr("\"runs\" is a mask that is held as runs of visible keys"));
}

void InspectorPanel::present(const Moment& moment) {
    table_->clear();
    table_->setWhyEmpty(moment.record ? tr("No input was recorded at this step.") : shown(moment.whyNoStep));
    if (!moment.record) return;
    const StepRecord& step = *moment.record;
    const auto before = moment.trace->recordIfKept(step.step - 1);
    const auto say = [this](const QString& text, bool isWrong = false) {
        QTreeWidgetItem* item = table_->add({text});
        item->setFirstColumnSpanned(true);
        item->setForeground(0, isWrong ? theme::colourOf(Ink::Wrong) : theme::quietText());
    };
    if (const std::string problem = expectedBesideSeen(moment.findingsFor(RuleView::Inputs), step.step);
        !problem.empty())
        say(shown(problem), true);
    if (step.error) say(shown(step.error->message), true);
    for (const InputRecord& input : std::span(step.inputs).first(std::min(step.inputs.size(), kMostListed))) {
        QTreeWidgetItem* item = table_->add({shown(input.path), shown(formatShape(input.shape)), shown(input.dtype),
                                             shown(input.device), changeOf(input, before.get())});
        if (input.wasChanged()) item->setForeground(4, theme::colourOf(Ink::Wrong));
    }
    for (size_t index = 0; before && index < std::min(before->inputs.size(), kMostListed); ++index) {
        const std::string& path = before->inputs[index].path;
        const bool isFirst = std::ranges::find(before->inputs, path, &InputRecord::path) ==
                             before->inputs.begin() + static_cast<int64_t>(index);
        if (isFirst && std::ranges::count(step.inputs, path, &InputRecord::path) == 0)
            table_->add({shown(path), {}, {}, {}, tr("no longer given")});
    }
    if (!step.source.empty()) say(tr("Called from %1").arg(shown(step.source)));
    if (!step.rowRecords.empty() && !step.rowRecords[moment.row].stop.empty())
        say(tr("Stopped: %1").arg(shown(step.rowRecords[moment.row].stop)));
    for (const std::string& remark : std::span(step.remarks).first(std::min(step.remarks.size(), kMostListed)))
        say(shown(remark));
    QStringList settings;
    for (const auto& [name, value] : step.settings) settings << shown(name + "=" + value);
    if (!settings.isEmpty()) say(tr("Settings: %1").arg(settings.join(", ")));
}

}  // namespace genscope::ui
