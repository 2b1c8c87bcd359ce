#include "ui/panels/branches_panel.h"

#include <QInputDialog>

#include "ui/widgets/table.h"

namespace genscope::ui {
namespace {

constexpr int kBranchRole = Qt::UserRole;
constexpr int kStepRole = Qt::UserRole + 1;

}  // namespace

BranchesPanel::BranchesPanel(Debugger& debugger)
    : Panel(debugger.document()), debugger_(debugger), table_(new Table({tr("branch or note"), tr("step")})) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_);
    table_->setRootIsDecorated(true);
    table_->setIndentation(12);
    table_->setHeaderHidden(true);
    table_->setTextElideMode(Qt::ElideMiddle);
    const auto go = [this](const QTreeWidgetItem* line) {
        const int64_t branch = line->data(0, kBranchRole).toLongLong();
        if (branch != debugger_.place().branch) debugger_.showBranch(branch);
        if (const QVariant step = line->data(0, kStepRole); step.isValid()) document().selectStep(step.toLongLong());
    };
    connect(table_, &QTreeWidget::itemClicked, this, go);
    connect(table_, &QTreeWidget::itemActivated, this, go);
    table_->setContextMenuPolicy(Qt::ActionsContextMenu);
    QAction* action = table_->addAction(tr("Rename the Branch…"), Qt::Key_F2, this, &BranchesPanel::rename);
    action->setObjectName("renameBranch");
    action->setShortcutContext(Qt::WidgetShortcut);
}

void BranchesPanel::rename() {
    if (document().stepCount() == 0) return;
    const TraceReader& trace = *document().trace();
    const Branch own = *std::ranges::find(trace.branches(), trace.branch(), &Branch::id);
    const QString name =
        QInputDialog::getText(this, tr("Rename the Branch"), tr("Name:"), QLineEdit::Normal, shown(own.label));
    if (!name.trimmed().isEmpty())
        debugger_.attach(own.firstStep, Attached::of(BranchName{name.trimmed().toStdString()}));
}

void BranchesPanel::present(const Moment& narrowed) {
    const Moment& moment = narrowed.all();
    if (!moment.trace) return;
    const std::tuple now(moment.trace->branches(), moment.trace->branch(), *moment.notes);
    if (std::exchange(listed_, now) == now) return;
    table_->clear();
    std::map<int64_t, QTreeWidgetItem*> lines;
    for (const Branch& branch : moment.trace->branches()) {
        QTreeWidgetItem* line = lines[branch.id] =
            table_->add({QString("%1: %2").arg(branch.id).arg(shown(branch.label)),
                         branch.parent ? tr("step %1").arg(branch.firstStep) : QString()},
                        branch.parent ? lines[*branch.parent] : nullptr);
        line->setData(0, kBranchRole, static_cast<qlonglong>(branch.id));
        if (branch.id != moment.trace->branch()) continue;
        QFont bold = font();
        bold.setBold(true);
        line->setFont(0, bold);
        for (const auto& [step, text] : *moment.notes) {
            QTreeWidgetItem* note =
                table_->add({"⚑ " + (text.empty() ? tr("bookmark") : shown(text)), tr("step %1").arg(step)}, line);
            note->setData(0, kBranchRole, static_cast<qlonglong>(branch.id));
            note->setData(0, kStepRole, static_cast<qlonglong>(step));
        }
    }
    table_->expandAll();
    table_->setCurrentItem(lines[moment.trace->branch()]);
}

}  // namespace genscope::ui
