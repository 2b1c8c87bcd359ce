#include "ui/panels/compare_panel.h"

#include <QComboBox>
#include <QFileDialog>

#include "core/charts/number_charts.h"
#include "core/session/opening.h"
#include "core/trace/describe.h"
#include "ui/panels/chart_panel.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

ComparePanel::ComparePanel(Document& document)
    : Panel(document),
      other_(new QComboBox),
      verdict_(plainLabel()),
      table_(new Table({tr("position"), tr("this"), tr("other")}, 2)),
      map_(new ChartView) {
    other_->setObjectName("compareWith");
    other_->setPlaceholderText(tr("Compare with…"));
    other_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
    verdict_->setObjectName("divergence");
    verdict_->setWordWrap(true);
    verdict_->setMinimumWidth(100);
    table_->header()->setSectionResizeMode(1, QHeaderView::Stretch);
    table_->headerItem()->setToolTip(1, tr("What the open trace was fed at this position"));
    auto* left = new QVBoxLayout;
    left->addWidget(other_);
    left->addWidget(table_, 1);
    auto* both = new QHBoxLayout;
    both->addLayout(left, 2);
    both->addWidget(map_, 3);
    column().addWidget(verdict_);
    column().addLayout(both, 1);
    wireChart(*map_, *this, document, [this](const QString& message) { verdict_->setText(message); });
    connect(other_, &QComboBox::activated, this, &ComparePanel::pickOther);
    for (const auto signal : {&QTreeWidget::itemClicked, &QTreeWidget::itemActivated}) {
        connect(table_, signal, this, [this](const QTreeWidgetItem* item) {
            this->document().selectStep(item->data(0, Qt::UserRole).toLongLong());
        });
    }
    connect(&worker_, &Worker::failed, verdict_, &QLabel::setText);
    connect(&worker_, &Worker::finished, this, &Panel::refresh);
}

void ComparePanel::offerOthers(const Moment& moment) {
    const Path& path = moment.trace->path();
    std::vector<Side> others;
    QStringList names;
    for (const Branch& branch : moment.trace->branches()) {
        if (branch.id == moment.trace->branch()) continue;
        others.push_back({path, branch.id});
        names << shown(describeBranch(branch));
    }
    if (otherFile_) {
        others.push_back({*otherFile_});
        names << shown(otherFile_->filename().string());
    }
    if (others != others_ || other_->count() == 0) {
        others_ = others;
        other_->clear();
        other_->addItems(names << tr("Another trace…"));
    }
    // With no choice made, a branch is compared with the line that it left.
    if (!chosen_ || std::ranges::count(others_, *chosen_) == 0) {
        const auto own = std::ranges::find(moment.trace->branches(), moment.trace->branch(), &Branch::id);
        chosen_ = own->parent       ? std::optional(Side{path, *own->parent})
                  : others_.empty() ? std::nullopt
                                    : std::optional(others_.back());
    }
    other_->setCurrentIndex(chosen_ ? static_cast<int>(std::ranges::find(others_, *chosen_) - others_.begin()) : -1);
}

void ComparePanel::compareWith(const QString& file) {
    otherFile_ = pathOf(file);
    chosen_ = Side{*otherFile_};
    asked_ = {};
    refresh();
}

void ComparePanel::pickOther(int index) {
    if (index < std::ssize(others_)) {
        chosen_ = others_[index];
    } else if (const QString name = QFileDialog::getOpenFileName(
                   this, tr("Compare With"), {}, tr("Traces and reports (*.gstrace *.zip);;All files (*)"));
               !name.isEmpty()) {
        return compareWith(name);
    }
    asked_ = {};
    refresh();
}

void ComparePanel::compare(const Question& question) {
    if (question.a != asked_.a || question.b != asked_.b) {
        comparison_.reset();
        verdict_->setText(tr("Comparing…"));
    }
    asked_ = question;
    worker_.start({}, [this, question](const Progress& progress) -> Worker::Completion {
        const bool isOtherFile = question.b.path != question.a.path;
        const auto other = openTrace(question.b.path, isOtherFile ? std::nullopt : std::optional(question.b.branch));
        const auto comparison = std::make_shared<const TraceDiff>(compareTraces(
            TraceReader(question.a.path, question.a.branch, question.a.request, progress), *other, progress));
        QStringList lines{shown(describeOutcome(*comparison, "The two agree", false))};
        if (!comparison->first) {
            for (const std::string& line : describeUncompared(*comparison)) lines << shown(line);
        }
        if (question.isIncomplete) lines << tr("This trace is incomplete.");
        if (isOtherFile && other->mayLackSteps()) lines << tr("The other trace is incomplete.");
        return [=, this] {
            otherTrace_ = other;
            comparison_ = comparison;
            rowShown_ = -1;
            verdict_->setText(lines.join(' '));
        };
    });
}

void ComparePanel::showComparison(const Moment& moment) {
    constexpr int64_t kListedEachWay = 150;
    map_->setChart(differenceChart(comparison_, moment.row));
    table_->clear();
    const auto& first = comparison_->first;
    const int64_t centre = first ? first->position.value_or(0) : 0;
    const Moment other{.trace = otherTrace_};
    const auto label = [](const Moment& side, int64_t id) {
        const QString text = id == kNoToken ? tr("embedding") : QString::fromStdString(side.tokenText(id));
        return text.endsWith(' ') ? withSpacesMarked(text) : text;
    };
    QTreeWidgetItem* parting = nullptr;
    for (const ComparedPosition& compared : comparison_->positions) {
        if (compared.row != moment.row || std::abs(compared.position - centre) > kListedEachWay ||
            table_->topLevelItemCount() > 4 * kListedEachWay)
            continue;
        QTreeWidgetItem* item = table_->add(
            {QString::number(compared.position), label(moment, compared.idInA), label(other, compared.idInB)});
        item->setData(0, Qt::UserRole, static_cast<qlonglong>(compared.step));
        for (int cell = 1; cell < 3 && compared.idInA != compared.idInB; ++cell)
            item->setForeground(cell, theme::colourOf(Ink::Wrong));
        if (parting == nullptr && first && first->row == moment.row && compared.position == centre &&
            compared.step >= first->step)
            parting = item;
    }
    otherTrace_->disconnect();
    if (parting == nullptr) return;
    parting->setIcon(0, theme::swatch(Ink::Wrong));
    table_->scrollToItem(parting, QAbstractItemView::PositionAtCenter);
}

void ComparePanel::present(const Moment& moment) {
    other_->setEnabled(moment.trace != nullptr);
    if (moment.trace) offerOthers(moment);
    if (moment.whole && !moment.trace->onlyRequest()) return;  // until the request has been read
    if (chosen_ && !worker_.isBusy() && !moment.trace->steps().empty()) {
        const Question question{{moment.trace->path(), moment.trace->branch(), moment.request},
                                *chosen_,
                                moment.trace->steps().size(),
                                moment.all().trace.get(),
                                moment.all().verdict->complete == false};
        if (question != asked_) compare(question);
    } else if (!worker_.isBusy()) {
        comparison_.reset();
        asked_ = {};
        verdict_->clear();
    }
    if (!comparison_) {
        table_->clear();
        map_->setChart({.whyEmpty = "Go back and change something to make a branch, or pick another trace. This panel "
                                    "then shows where the two diverge."});
    } else if (std::exchange(rowShown_, moment.row) != moment.row) {
        showComparison(moment);
    }
}

}  // namespace genscope::ui
