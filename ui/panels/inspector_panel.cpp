#include "ui/panels/inspector_panel.h"

#include <QFontDatabase>
#include <QPlainTextEdit>
#include <QSplitter>

#include "ui/state/input_sheet.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

struct InputColumn {
    enum : std::uint8_t { Name, Layers, Sizes, Type, Where, Change, Values };
};

QString keyOf(const QTreeWidgetItem& item) {
    return item.text(InputColumn::Name) + "\n" + item.text(InputColumn::Layers);
}

}  // namespace

InspectorPanel::InspectorPanel(Debugger& debugger)
    : Panel(debugger.document()),
      debugger_(debugger),
      table_(new Table({tr("input"), tr("given to"), tr("shape"), tr("dtype"), tr("device"),
                        tr("since the step before"), tr("values")},
                       InputColumn::Values)),
      whole_(new QPlainTextEdit) {
    auto* both = new QSplitter(Qt::Vertical);
    both->addWidget(table_);
    both->addWidget(whole_);
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(both);
    whole_->setObjectName("values");
    whole_->setReadOnly(true);
    whole_->setFrameShape(QFrame::NoFrame);
    whole_->setFont(QFontDatabase::systemFont(QFontDatabase::FixedFont));
    whole_->hide();
    table_->header()->moveSection(InputColumn::Values, InputColumn::Type);
    table_->header()->setSectionResizeMode(InputColumn::Values, QHeaderView::Interactive);
    table_->header()->setStretchLastSection(true);
    table_->setColumnWidth(InputColumn::Values, 150);
    table_->headerItem()->setToolTip(InputColumn::Type,
                                     tr("\"runs\" means that the mask is stored as ranges of visible keys"));
    table_->headerItem()->setToolTip(InputColumn::Values, tr("Click a line to see more of its values"));
    connect(table_, &QTreeWidget::currentItemChanged, this, [this](const QTreeWidgetItem* item) {
        if (item != nullptr) chosen_ = keyOf(*item);
        showChosen();
    });
    connect(
        &debugger, &Debugger::changed, this,
        [this] {
            if (debugger_.isOutsideEngine() && asked_ != document().moment().record) refresh();
        },
        Qt::QueuedConnection);
}

void InspectorPanel::askForValues(const Moment& moment) {
    if (moment.record == asked_) return;
    values_.clear();
    if (!debugger_.isOutsideEngine() || !debugger_.isIdle()) return;
    asked_ = moment.record;
    debugger_.withSession(tr("Reading the inputs"),
                          [this, place = Place{moment.trace->branch(), moment.step()}](
                              LiveSession& live, const Progress&) -> Worker::Completion {
                              return [this, values = live.target()->inputValues(place)] {
                                  values_ = values;
                                  refresh();
                              };
                          });
}

void InspectorPanel::showChosen() {
    const QTreeWidgetItem* item = table_->currentItem();
    whole_->setPlainText(item != nullptr ? item->data(InputColumn::Values, Qt::UserRole).toString() : QString());
    whole_->setVisible(item != nullptr && fontMetrics().horizontalAdvance(item->text(InputColumn::Values)) >
                                              table_->columnWidth(InputColumn::Values));
}

void InspectorPanel::listInputs(const Moment& moment) {
    constexpr int kLettersInLine = 200;
    const auto before = moment.trace->recordIfKept(moment.step() - 1);
    table_->setColumnHidden(InputColumn::Values, values_.empty());
    for (const auto& [index, input, layers, change] : inputSheet(*moment.record, before.get())) {
        const bool isOneLayer = layers.size() == 1 && layers[0].size() == 1;
        const QString takers = layers.empty()
                                   ? tr("the model")
                                   : (isOneLayer ? tr("layer %1") : tr("layers %1")).arg(shown(formatRuns(layers)));
        const QString values = index && *index < values_.size() ? shownLines(values_[*index]) : QString();
        QTreeWidgetItem* item = table_->add(
            {shown(input.path), takers, index ? shown(formatShape(input.shape)) : QString(), shown(input.dtype),
             shown(input.device), shown(change), values.simplified().left(kLettersInLine)});
        item->setData(InputColumn::Values, Qt::UserRole, values);
        if (wasChanged(input)) item->setForeground(InputColumn::Change, theme::colourOf(Ink::Wrong));
        if (keyOf(*item) == chosen_) table_->setCurrentItem(item);
    }
}

void InspectorPanel::present(const Moment& moment) {
    constexpr size_t kMostRemarks = 500;
    table_->clear();
    table_->setWhyEmpty(moment.record ? tr("No input was recorded at this step.") : shown(moment.whyNoStep));
    if (!moment.record) return;
    askForValues(moment);
    const StepRecord& step = *moment.record;
    const auto say = [this](const QString& text, bool isWrong = false) {
        QTreeWidgetItem* item = table_->add({text});
        item->setFirstColumnSpanned(true);
        item->setForeground(0, isWrong ? theme::colourOf(Ink::Wrong) : theme::quietText());
    };
    if (const std::string problem = expectedBesideSeen(moment.findingsFor(RuleView::Inputs), step.step);
        !problem.empty())
        say(shown(problem), true);
    if (step.error) say(shown(step.error->message), true);
    listInputs(moment);
    if (!step.source.empty()) say(tr("Called from %1").arg(shown(step.source)));
    if (!step.rowRecords.empty() && !step.rowRecords[moment.row].stop.empty())
        say(tr("Stopped: %1").arg(shown(step.rowRecords[moment.row].stop)));
    for (const std::string& remark : std::span(step.remarks).first(std::min(step.remarks.size(), kMostRemarks)))
        say(shown(remark));
    const auto id = step.sequenceAt(moment.row, 0).request;
    const Request request = id ? moment.trace->request(*id).value_or(Request()) : Request();
    QStringList settings;
    for (const auto& [name, value] : request.settings) settings << shown(name + "=" + value);
    if (!settings.isEmpty()) say(tr("Settings: %1").arg(settings.join(", ")));
}

}  // namespace genscope::ui
