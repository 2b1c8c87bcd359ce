#include "ui/panels/comparison_view.h"

#include <QFontDatabase>
#include <QGridLayout>

#include "core/charts/comparison_charts.h"
#include "ui/widgets/chart_view.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

QLabel* wrappedLabel(const char* name) {
    QLabel* label = plainLabel();
    label->setObjectName(name);
    label->setWordWrap(true);
    label->setMinimumWidth(100);
    label->setTextInteractionFlags(Qt::TextSelectableByMouse);
    return label;
}

QString tokenLabel(const Explanation& told, size_t side, int64_t id) {
    const QString text = QString::fromStdString(tokenTextIn(told, side, id));
    return text.endsWith(' ') ? withSpacesMarked(text) : text;
}

}  // namespace

ComparisonView::ComparisonView()
    : cause_(wrappedLabel("divergence")),
      notes_(wrappedLabel("comparisonNotes")),
      lines_(wrappedLabel("comparedLines")),
      texts_(new Table({tr("position"), {}, {}}, 2)),
      map_(new ChartView),
      parts_(new ChartView),
      differences_(new Table({tr("kind"), tr("what differs")}, 1)),
      next_(new Table({tr("next token"), {}, {}})),
      upper_(new QWidget) {
    texts_->setObjectName("comparedTexts");
    texts_->header()->setSectionResizeMode(1, QHeaderView::Stretch);
    parts_->setObjectName("comparedParts");
    differences_->setObjectName("differences");
    differences_->wrap(1);
    differences_->setWhyEmpty(tr("No package, setting or weight differs."));
    next_->setObjectName("comparedNext");
    next_->setWhyEmpty(tr("The two predict no token from the same text."));
    lines_->setFont(QFontDatabase::systemFont(QFontDatabase::FixedFont));
    lines_->setBackgroundRole(QPalette::AlternateBase);
    lines_->setAutoFillBackground(true);
    lines_->setMargin(6);
    notes_->setForegroundRole(QPalette::PlaceholderText);
    auto* top = new QHBoxLayout(upper_);
    top->setContentsMargins(0, 0, 0, 0);
    top->addWidget(parts_, 3);
    top->addWidget(differences_, 2);
    auto* bottom = new QHBoxLayout;
    bottom->addWidget(texts_, 3);
    bottom->addWidget(next_, 2);
    bottom->addWidget(map_, 5);
    auto* column = new QVBoxLayout(this);
    column->setContentsMargins(0, 0, 0, 0);
    for (QLabel* label : {cause_, lines_, notes_}) column->addWidget(label);
    column->addWidget(upper_, 1);
    column->addLayout(bottom, 1);
    for (const auto signal : {&QTreeWidget::itemClicked, &QTreeWidget::itemActivated}) {
        connect(texts_, signal, this, [this](const QTreeWidgetItem* item) {
            if (const QVariant step = item->data(0, Qt::UserRole); step.isValid()) Q_EMIT stepPicked(step.toLongLong());
        });
    }
    setRoomy(false);
}

void ComparisonView::setRoomy(bool isRoomy) {
    isRoomy_ = isRoomy;
    for (QWidget* each : std::initializer_list<QWidget*>{upper_, next_}) each->setVisible(isRoomy);
    for (QLabel* label : {lines_, notes_}) label->setVisible(isRoomy && !label->text().isEmpty());
    QFont font = this->font();
    font.setPointSizeF(font.pointSizeF() * (isRoomy ? 1.15 : 1));
    cause_->setFont(font);
    cause_->setMargin(isRoomy ? 6 : 0);
}

void ComparisonView::say(const QString& sentence) {
    told_.reset();
    cause_->setText(sentence);
    for (QLabel* label : {lines_, notes_}) label->clear();
    for (Table* table : {texts_, differences_, next_}) table->clear();
    parts_->setChart({.whyEmpty = " "});
    map_->setChart(
        {.whyEmpty = !sentence.isEmpty()
                         ? " "
                         : "Drop two traces, checkpoints or scripts on the window, pick an earlier run, or go back and "
                           "change something to make a branch. This panel then shows where the two diverge, and why."});
    setRoomy(isRoomy_);
}

void ComparisonView::present(std::shared_ptr<const Explanation> told, int64_t row, const QStringList& names) {
    told_ = std::move(told);
    QStringList sentences{shown(describeWhere(*told_)), shown(headlineOf(*told_, "The two agree"))};
    QStringList notes;
    for (const std::string& note : told_->notes) (told_->cause ? notes : sentences) << shown(note);
    if (told_->drift) notes << shown(describeDrift(*told_->drift));
    for (const std::string& path : told_->incomplete) sentences << tr("%1 is incomplete.").arg(shown(path));
    sentences.removeAll("");
    cause_->setText(sentences.join(' '));
    notes_->setText(notes.join(' '));
    for (Table* table : {texts_, next_}) {
        for (const int side : {0, 1}) table->headerItem()->setText(side + 1, names[side]);
    }
    parts_->setChart(partsChart(told_));
    map_->setChart(differenceChart(told_, row));
    showLines();
    showTexts(row);
    showDifferences();
    showNextTokens();
    setRoomy(isRoomy_);
}

void ComparisonView::showLines() {
    QStringList lines;
    const auto add = [&](int side, const SourcePlace& place) {
        lines << QString("%1  %2\n        %3")
                     .arg(texts_->headerItem()->text(side + 1).leftJustified(6), shown(describeLine(place)),
                          shown(place.statement));
    };
    if (told_->lineInFirst) add(0, *told_->lineInFirst);
    if (told_->cause && !told_->cause->places.empty()) add(1, told_->cause->places[0]);
    lines_->setText(lines.join('\n'));
}

void ComparisonView::showTexts(int64_t row) {
    constexpr int64_t kListedEachWay = 150;
    texts_->clear();
    const TraceDiff& diff = told_->diff;
    std::map<int64_t, std::pair<std::array<std::optional<int64_t>, 2>, QVariant>> lines;  // by position
    for (const ComparedPosition& each : diff.positions) {
        if (each.row == row)
            lines.try_emplace(each.position, std::array<std::optional<int64_t>, 2>{each.idInA, each.idInB},
                              static_cast<qlonglong>(each.stepInB));
    }
    // One may go on after the other, and neither's last token is fed.
    const int64_t paired = lines.empty() ? 0 : lines.rbegin()->first + 1;
    for (size_t side = 0; side < 2 && row == (diff.first ? diff.first->row : 0); ++side) {
        for (int64_t position = paired; position < std::ssize(diff.sequences.at(side)); ++position)
            lines[position].first.at(side) = diff.sequences.at(side)[position];
    }
    const auto parting =
        std::ranges::find_if(lines, [](const auto& each) { return each.second.first[0] != each.second.first[1]; });
    const int64_t centre = parting != lines.end() ? parting->first : diff.first ? diff.first->position.value_or(0) : 0;
    for (const auto& [position, line] : lines) {
        if (std::abs(position - centre) > kListedEachWay) continue;
        const auto& [a, b] = line.first;
        QTreeWidgetItem* item = texts_->add({QString::number(position), a ? tokenLabel(*told_, 0, *a) : QString(),
                                             b ? tokenLabel(*told_, 1, *b) : QString()});
        item->setData(0, Qt::UserRole, line.second);
        for (int cell = 1; cell < 3 && a != b; ++cell) item->setForeground(cell, theme::colourOf(Ink::Wrong));
        if (position != centre || !diff.first) continue;
        item->setIcon(0, theme::swatch(Ink::Wrong));
        texts_->setCurrentItem(item, 0, QItemSelectionModel::NoUpdate);
    }
    if (texts_->currentItem() != nullptr)
        texts_->scrollToItem(texts_->currentItem(), QAbstractItemView::PositionAtCenter);
}

void ComparisonView::showDifferences() {
    constexpr int kMostListed = 300;
    differences_->clear();
    for (const Difference& each : told_->differences) {
        if (differences_->topLevelItemCount() == kMostListed) break;
        QTreeWidgetItem* item = differences_->add({shown(each.kind), shown(describeDifference(each)) + "."});
        if (each.isFault) item->setIcon(0, theme::swatch(Ink::Wrong));
    }
}

void ComparisonView::showNextTokens() {
    next_->clear();
    const auto share = [](const std::optional<float>& each) {
        return each ? QString::number(100 * *each, 'f', 1) + "%" : QString("–");
    };
    for (const NextToken& each : nextTokensOf(*told_)) {
        QTreeWidgetItem* item = next_->add({withSpacesMarked(QString::fromStdString(each.text)),
                                            share(each.probabilities[0]), share(each.probabilities[1])});
        for (const int cell : {1, 2}) item->setTextAlignment(cell, Qt::AlignRight | Qt::AlignVCenter);
    }
}

}  // namespace genscope::ui
