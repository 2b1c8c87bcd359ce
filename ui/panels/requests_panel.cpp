#include "ui/panels/requests_panel.h"

#include "core/charts/request_sheet.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

struct RequestColumn {
    enum : std::uint8_t { Label, Text };
};

void show(QTreeWidgetItem* item, const RequestLine& line, const Verdict& verdict) {
    Table::fill(item, {shown(line.label), shown(line.text)});
    for (const int cell : {RequestColumn::Label, RequestColumn::Text})
        item->setTextAlignment(cell, Qt::AlignLeft | Qt::AlignTop);
    const bool isWrong = line.finding != nullptr && isError(*line.finding);
    item->setIcon(RequestColumn::Label,
                  line.finding == nullptr ? QIcon() : theme::swatch(isWrong ? Ink::Wrong : Ink::Embedding));
    item->setData(RequestColumn::Label, Qt::UserRole,
                  line.finding == nullptr ? -1 : static_cast<int>(line.finding - verdict.findings.data()));
}

}  // namespace

RequestsPanel::RequestsPanel(Document& document) : Panel(document), table_(new Table({{}, {}}, RequestColumn::Text)) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_);
    table_->setHeaderHidden(true);
    table_->setRootIsDecorated(true);
    table_->setIndentation(12);
    table_->wrap(RequestColumn::Text);
    table_->setWhyEmpty(tr("Each request's settings and result will appear here."));
    connect(table_, &QTreeWidget::itemExpanded, this, &RequestsPanel::fill);
    connect(table_, &QTreeWidget::itemClicked, this, &RequestsPanel::pick);
    connect(table_, &QTreeWidget::itemActivated, this, &RequestsPanel::pick);
}

void RequestsPanel::fill(QTreeWidgetItem* heading) {
    const auto lines = linesOf(shown_, shown_.runIndex->requests.at(table_->indexOfTopLevelItem(heading)));
    while (heading->childCount() > std::ssize(lines)) delete heading->child(heading->childCount() - 1);
    for (int index = 0; index < std::ssize(lines); ++index) {
        ui::show(index < heading->childCount() ? heading->child(index) : table_->add({}, heading), lines[index],
                 *shown_.verdict);
    }
}

void RequestsPanel::pick(const QTreeWidgetItem* item) {
    const int finding = item->data(RequestColumn::Label, Qt::UserRole).toInt();
    if (item->parent() != nullptr && finding >= 0) return document().select(shown_.verdict->findings.at(finding));
    if (item->parent() == nullptr)
        document().selectStep(shown_.runIndex->requests.at(table_->indexFromItem(item).row()).step);
}

void RequestsPanel::present(const Moment& moment) {
    const bool isNew = moment.runIndex != shown_.runIndex || moment.verdict != shown_.verdict;
    const bool moved = moment.step() != shown_.step() || moment.row != shown_.row || table_->currentItem() == nullptr;
    if (moment.trace != shown_.trace) table_->clear();
    shown_ = moment;
    const std::vector<Request>& requests = moment.runIndex->requests;
    while (table_->topLevelItemCount() > std::ssize(requests))
        delete table_->topLevelItem(table_->topLevelItemCount() - 1);
    for (int index = 0; index < std::ssize(requests); ++index) {
        const bool isAdded = index == table_->topLevelItemCount();
        QTreeWidgetItem* heading = isAdded ? table_->add({}) : table_->topLevelItem(index);
        heading->setChildIndicatorPolicy(QTreeWidgetItem::ShowIndicator);
        if (isNew || isAdded) ui::show(heading, headingOf(moment, requests[index]), *moment.verdict);
        if (isNew && heading->isExpanded()) fill(heading);
        if ((moved || isAdded) && moment.record &&
            moment.record->sequenceAt(moment.row, 0).request == requests[index].id) {
            heading->setExpanded(true);
            table_->setCurrentItem(heading);
            table_->scrollToItem(heading, QAbstractItemView::PositionAtTop);
        }
    }
}

}  // namespace genscope::ui
