#include "ui/panels/findings_panel.h"

#include <QApplication>
#include <QClipboard>
#include <QFileDialog>
#include <QInputDialog>
#include <QPlainTextEdit>

#include "core/base/home.h"
#include "core/io/model_folder.h"
#include "core/session/verdict.h"
#include "core/trace/describe.h"
#include "ui/widgets/buttons.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

constexpr int kUnjudgedLines = 2;

struct FindingColumn {
    enum : std::uint8_t { Where, Message };
};

QString allClear(const Moment& moment) {
    if (moment.trace && moment.trace->steps().empty() && !moment.trace->session().holdsSequence)
        return QObject::tr("The rules check each step as it runs, and what they find appears here.");
    if (!moment.trace || moment.trace->steps().empty())
        return QObject::tr(
            "The rules check each step as it runs. To see them at work, pick a fault in the toolbar, or a lesson.");
    return shown(describeNoFindings(*moment.runVerdict, moment.trace->steps().numbers().size()));
}

}  // namespace

FindingsPanel::FindingsPanel(Debugger& debugger)
    : Panel(debugger.document()),
      debugger_(debugger),
      allow_(buttonFor("allowRule", {}, tr("An allowed rule's findings are greyed, and Run does not stop for them"),
                       [this] {
                           if (const Finding* finding = current())
                               document().setAllowed(finding->rule, !isAllowed(*finding, document().allowed()));
                       })),
      more_(buttonFor("checkMore", {}, {}, [this] { checkMore(); })),
      table_(new Table({{}, {}}, FindingColumn::Message)),
      unjudged_(new QPlainTextEdit) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_, 1);
    auto* foot = new QHBoxLayout;
    foot->addWidget(unjudged_, 1);
    foot->addStretch();
    foot->addWidget(more_);
    foot->addWidget(allow_);
    column().addLayout(foot);
    connect(table_, &QTreeWidget::currentItemChanged, this, &FindingsPanel::offerAllowing);
    unjudged_->setObjectName("unjudged");
    unjudged_->setReadOnly(true);
    unjudged_->setFrameShape(QFrame::NoFrame);
    unjudged_->setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);  // the lines wrap, and a bar would hide one
    unjudged_->viewport()->setAutoFillBackground(false);
    unjudged_->document()->setDocumentMargin(2);
    unjudged_->setFixedHeight((kUnjudgedLines * fontMetrics().lineSpacing()) + 6);
    table_->setHeaderHidden(true);
    table_->setRootIsDecorated(true);
    table_->setIndentation(12);
    table_->wrap(FindingColumn::Message);
    const auto select = [this](const QTreeWidgetItem* item) {
        if (item != nullptr)
            this->document().selectInRun(listed_.at(item->data(FindingColumn::Where, Qt::UserRole).toInt()));
    };
    connect(table_, &QTreeWidget::itemClicked, this, select);
    connect(table_, &QTreeWidget::itemActivated, this, select);
    table_->setContextMenuPolicy(Qt::ActionsContextMenu);
    table_
        ->addAction(tr("Copy"), QKeySequence::Copy, this,
                    [this] {
                        if (const auto* item = table_->currentItem())
                            QApplication::clipboard()->setText(item->text(FindingColumn::Message));
                    })
        ->setShortcutContext(Qt::WidgetShortcut);
}

const Finding* FindingsPanel::current() const {
    const QTreeWidgetItem* item = table_->currentItem();
    const size_t index = item == nullptr ? listed_.size() : item->data(FindingColumn::Where, Qt::UserRole).toInt();
    return index < listed_.size() ? &listed_[index] : nullptr;
}

void FindingsPanel::offerAllowing() {
    const Finding* finding = current();
    allow_->setVisible(finding != nullptr && finding->follows.empty());
    if (finding != nullptr)
        allow_->setText(isAllowed(*finding, document().allowed()) ? tr("Enforce the Rule") : tr("Allow the Rule"));
}

void FindingsPanel::checkMore() {
    if (debugger_.canCheckMore()) return debugger_.restartWithAllChecks();
    const TraceReader& trace = *document().trace();
    const bool isEngines = trace.session().holdsSequence;
    const Host& host = *debugger_.host();
    std::string folder =
        trace.model().path.empty() && isEngines && !host.isRemote() ? demoModelFolder().string() : trace.model().path;
    // A stranger's trace could name any folder, so the user confirms it.
    if (!debugger_.isLive() || folder.empty() || trace.model().isGguf) {
        const QString title = tr("The Checkpoint That This Run Should Match");
        folder = pathOf(host.isRemote() ? QInputDialog::getText(this, title, tr("Its folder or name on the host:"),
                                                                QLineEdit::Normal, shown(withHomeShortened(folder)))
                                        : QFileDialog::getExistingDirectory(this, title, shown(folder)));
    }
    if (!folder.empty()) Q_EMIT checkWanted(folder);
}

void FindingsPanel::present(const Moment& narrowed) {
    const Moment& moment = narrowed.all();
    table_->setWhyEmpty(allClear(moment));
    QStringList lines;
    for (const std::string& line : describeScope(*moment.runVerdict)) lines << shown(line);
    // Setting the same text again would scroll it back to the top.
    if (const QString text = lines.join('\n'); text != unjudged_->toPlainText()) unjudged_->setPlainText(text);
    unjudged_->setToolTip(lines.isEmpty() ? QString() : toolTipOf(lines.join('\n')));
    unjudged_->setVisible(!lines.isEmpty() && moment.trace && !moment.trace->steps().empty());

    more_->setVisible(unjudged_->isVisibleTo(this) && !describeUnjudged(*moment.runVerdict).empty() &&
                      !storesVerdict(moment.trace->session()));
    more_->setText(debugger_.canCheckMore() ? tr("Restart with All Checks") : tr("Check Against a Checkpoint…"));
    more_->setToolTip(debugger_.canCheckMore()
                          ? tr("Run the script again, without torch.compile and with no limit on the checks' time")
                          : tr("Feed a checkpoint the same input, with no limit of time, and compare every layer"));

    const std::vector<Finding>& findings = moment.runVerdict->findings;
    const auto isSame = [](const Finding& a, const Finding& b) {
        return a.facts == b.facts && a.cause == b.cause && a.follows == b.follows;
    };
    if (!std::ranges::equal(findings, listed_, isSame)) {
        table_->clear();
        std::map<std::string, QTreeWidgetItem*> roots;
        for (size_t index = 0; index < findings.size(); ++index) {
            const Finding& finding = findings[index];
            QTreeWidgetItem* item =
                table_->add({{}, shown(messageOf(finding) + (finding.proof.empty() ? "" : " Proof: " + finding.proof))},
                            roots[finding.follows]);
            if (finding.follows.empty() && !finding.rule.empty()) roots[finding.rule] = item;
            item->setData(FindingColumn::Where, Qt::UserRole, static_cast<int>(index));
            item->setIcon(FindingColumn::Where, theme::swatch(isError(finding) ? Ink::Wrong : Ink::Embedding));
            for (const int cell : {FindingColumn::Where, FindingColumn::Message})
                item->setTextAlignment(cell, Qt::AlignLeft | Qt::AlignTop);
            const Rule* rule = findRule(finding.rule);
            item->setToolTip(FindingColumn::Where,
                             toolTipOf(tr("%1. The rule holds when %2.")
                                           .arg(shown(finding.severity), rule != nullptr ? rule->holdsWhen : "?")));
        }
    }
    listed_ = findings;
    for (QTreeWidgetItemIterator item(table_); *item != nullptr; ++item) {
        const Finding& finding = listed_[(*item)->data(FindingColumn::Where, Qt::UserRole).toInt()];
        const bool allowed = isAllowed(finding, document().allowed());
        (*item)->setText(FindingColumn::Where,
                         shown(finding.rule) + "\n" + (allowed ? tr("allowed") : shown(describePlace(finding))));
        for (const int cell : {FindingColumn::Where, FindingColumn::Message})
            (*item)->setData(cell, Qt::ForegroundRole, allowed ? QVariant(QBrush(theme::quietText())) : QVariant());
    }
    offerAllowing();
}

}  // namespace genscope::ui
