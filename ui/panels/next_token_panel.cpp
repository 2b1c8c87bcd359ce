#include "ui/panels/next_token_panel.h"

#include <cmath>

#include "ui/widgets/share_bars.h"
#include "ui/widgets/table.h"

namespace genscope::ui {
namespace {

struct TokenColumn {
    enum : std::uint8_t { Token, Probability, Sampled, Logit };
};

QString whyEmpty(const Moment& moment) {
    if (!moment.record) return QObject::tr("The model's likeliest next tokens will appear here.");
    if (moment.record->failed) return QObject::tr("The step failed before it had logits.");
    if (moment.trace->session().redacted) return QObject::tr("The trace is redacted, so it holds no tokens.");
    return QObject::tr("No logits were read for this row at this step.");
}

}  // namespace

NextTokenPanel::NextTokenPanel(Document& document)
    : Panel(document),
      table_(new Table({tr("token"), tr("probability"), tr("drawn at"), tr("logit")}, TokenColumn::Probability)) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_);
    table_->header()->setSectionResizeMode(TokenColumn::Token, QHeaderView::Interactive);
    table_->setColumnWidth(TokenColumn::Token, 92);
    table_->setColumnHidden(TokenColumn::Sampled, true);
    table_->headerItem()->setToolTip(TokenColumn::Probability, tr("The softmax of the model's own logits"));
    table_->headerItem()->setToolTip(TokenColumn::Sampled,
                                     tr("The probability after temperature, top-k, top-p and any other processor"));
    table_->headerItem()->setToolTip(TokenColumn::Logit, tr("The model's raw score for the token"));
    table_->setItemDelegateForColumn(TokenColumn::Probability, new ShareBars(this));
    const auto pick = [this](const QTreeWidgetItem* item) {
        if (item != nullptr) Q_EMIT tokenPicked(item->data(TokenColumn::Token, Qt::UserRole).toLongLong());
    };
    connect(table_, &QTreeWidget::itemDoubleClicked, this, pick);
    table_->setContextMenuPolicy(Qt::ActionsContextMenu);
    table_
        ->addAction(tr("Choose This Token Instead"), QKeySequence(Qt::Key_Return), this,
                    [=, this] { pick(table_->currentItem()); })
        ->setShortcutContext(Qt::WidgetShortcut);
}

QTreeWidgetItem* NextTokenPanel::addToken(const Moment& moment, int64_t id, const QString& probability,
                                          const QString& logit) {
    const TopK& processed = moment.record->rowRecords[moment.row].processed;
    const auto drawn = std::ranges::find(processed.ids, id);
    const QString text = QString::fromStdString(moment.tokenText(id, moment.record->model));
    QTreeWidgetItem* item = table_->add(
        {withSpacesMarked(text), probability,
         drawn == processed.ids.end() ? "–" : percentOf(processed.probabilities[drawn - processed.ids.begin()]),
         logit});
    const bool isChosen = id == moment.record->chosen[moment.row];
    QFont style = font();
    style.setBold(isChosen);
    item->setFont(TokenColumn::Token, style);
    item->setData(TokenColumn::Token, Qt::UserRole, static_cast<qlonglong>(id));
    item->setTextAlignment(TokenColumn::Logit, Qt::AlignRight | Qt::AlignVCenter);
    item->setToolTip(
        TokenColumn::Token,
        toolTipOf(tr("\"%1\", id %2. ").arg(text, QString::number(id)) +
                  (isChosen ? tr("It was chosen.") : tr("Double-click to choose it instead, on a new branch."))));
    if (isChosen) table_->scrollToItem(item);
    return item;
}

void NextTokenPanel::present(const Moment& moment) {
    table_->setWhyEmpty(whyEmpty(moment));
    const bool isSame = std::exchange(shownStep_, moment.record) == moment.record;
    if (std::exchange(shownRow_, moment.row) == moment.row && isSame) return;
    table_->clear();
    table_->setColumnHidden(TokenColumn::Sampled, true);
    const bool isBatch = moment.record && moment.record->rows > 1;
    table_->headerItem()->setText(TokenColumn::Token, isBatch ? tr("token, row %1").arg(moment.row) : tr("token"));
    if (!moment.record || moment.record->rowRecords.empty()) return;
    const RowRecord& row = moment.record->rowRecords[moment.row];
    table_->setColumnHidden(TokenColumn::Sampled, row.processed.ids.empty());
    constexpr size_t kMostShown = 50;
    const auto listed = std::span(row.top.ids).first(std::min(row.top.ids.size(), kMostShown));
    const int64_t chosen = moment.record->chosen[moment.row];
    if (chosen != kNoToken && !listed.empty() && std::ranges::count(listed, chosen) == 0) {
        // It goes first, where it is seen. Its bound is rounded up, to stay true.
        const QString bound =
            percentOf(std::max(std::ceil(1000 * row.top.probabilities[listed.size() - 1]), 1.0F) / 1000);
        QTreeWidgetItem* item = addToken(moment, chosen, "<" + bound, "–");
        item->setData(TokenColumn::Probability, Qt::UserRole, NAN);
        item->setToolTip(TokenColumn::Probability,
                         tr("The chosen token is not among the %1 likeliest, so the trace has no probability "
                            "for it. It is below that of the last one listed.")
                             .arg(listed.size()));
    }
    for (size_t rank = 0; rank < listed.size(); ++rank) {
        addToken(moment, listed[rank], percentOf(row.top.probabilities[rank]),
                 QString::number(row.top.logits[rank], 'f', 2))
            ->setData(TokenColumn::Probability, Qt::UserRole, row.top.probabilities[rank]);
    }
}

}  // namespace genscope::ui
