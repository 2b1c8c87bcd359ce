#include "ui/panels/items_panel.h"

#include <QApplication>
#include <QClipboard>
#include <QFileInfo>
#include <QLineEdit>
#include <QScrollBar>
#include <cmath>

#include "ui/state/call_stack.h"
#include "ui/widgets/buttons.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

struct ItemColumn {
    enum : std::uint8_t { Name, Sizes, Peak };
};

bool isNonFinite(const StepItem& item) {
    return item.peak && !std::isfinite(*item.peak);
}

/// A mask is infinite on purpose, so a NaN goes first, and then only a module's output counts.
const StepItem* firstNonFinite(const StepItems& inside) {
    const auto& all = inside.items;
    const auto isOwn = [&](const StepItem& item) {
        return std::ranges::none_of(
            all, [&](const StepItem& child) { return child.parent == &item - all.data() && isNonFinite(child); });
    };
    auto found = std::ranges::find_if(all, [&](const StepItem& item) {
        return !isOfStack(item) && item.peak && std::isnan(*item.peak) && (item.kind != "module" || isOwn(item));
    });
    if (found == all.end())
        found =
            std::ranges::find_if(all, [](const StepItem& item) { return item.kind == "module" && isNonFinite(item); });
    return found == all.end() ? nullptr : &*found;
}

QString lineOf(const SourcePlace& place) {
    return QString("%1:%2").arg(QFileInfo(shown(place.file)).fileName()).arg(place.line);
}

}  // namespace

ItemsPanel::ItemsPanel(Insides& insides, Kind kind)
    : Panel(insides.debugger().document()),
      insides_(insides),
      kind_(kind),
      filter_(new QLineEdit),
      toNonFinite_(buttonFor("firstNonFinite", tr("First NaN"),
                             tr("Go to the first operation that gave a NaN or an infinity"),
                             [this] { selectFirstNonFinite(); })),
      remark_(plainLabel()),
      table_(kind == Kind::Model ? new Table({tr("part"), tr("shape"), tr("largest")})
                                 : new Table({tr("frame or variable"), tr("value")}, ItemColumn::Sizes)) {
    column().setContentsMargins(0, 2, 0, 0);
    auto* top = new QHBoxLayout;
    top->addWidget(filter_, 1);
    top->addWidget(toNonFinite_);
    column().addLayout(top);
    column().addWidget(remark_);
    column().addWidget(table_, 1);
    filter_->setPlaceholderText(tr("Filter, such as 3.mlp or keys"));
    filter_->setClearButtonEnabled(true);
    filter_->setVisible(kind == Kind::Model);
    toNonFinite_->hide();
    remark_->setWordWrap(true);
    remark_->setForegroundRole(QPalette::PlaceholderText);
    remark_->hide();
    table_->setRootIsDecorated(true);
    table_->setIndentation(12);
    // Fitting a column to thousands of lines would take longer than reading them.
    const int letter = fontMetrics().horizontalAdvance('0');
    for (const auto& [cell, letters] :
         kind == Kind::Model ? std::vector{std::pair(1, 15), {2, 8}} : std::vector{std::pair(0, 26)}) {
        table_->header()->setSectionResizeMode(cell, QHeaderView::Interactive);
        table_->setColumnWidth(cell, letters * letter);
    }
    if (kind == Kind::Model)
        table_->headerItem()->setToolTip(ItemColumn::Peak, tr("The largest magnitude in its tensor"));

    connect(&insides.debugger(), &Debugger::changed, this, &Panel::refresh, Qt::QueuedConnection);
    connect(&insides.debugger(), &Debugger::replaced, filter_, &QLineEdit::clear);
    connect(filter_, &QLineEdit::textChanged, this, &ItemsPanel::filter);
    const auto select = [this](const QTreeWidgetItem* line) {
        const StepItem* item = itemOf(line);
        if (item == nullptr) return;
        insides_.select(*item);
        // A weight or a variable has no line of its own.
        while (!item->place && item->parent) item = &listed_->items[*item->parent];
        if (item->place) document().selection().setLine(item->place);
    };
    // Gaining the keyboard makes a line current, but does not select it.
    connect(table_, &QTreeWidget::itemSelectionChanged, this, [=, this] { select(table_->selectedItems().value(0)); });
    connect(table_, &QTreeWidget::itemClicked, this, select);
    connect(table_, &QTreeWidget::itemActivated, this, [this](const QTreeWidgetItem* line) {
        if (!itemOf(line)->dtype.empty()) Q_EMIT tensorWanted();
    });
    connect(table_, &QTreeWidget::itemExpanded, this,
            [this](const QTreeWidgetItem* line) { expanded_.insert(itemOf(line)->path); });
    connect(table_, &QTreeWidget::itemCollapsed, this,
            [this](const QTreeWidgetItem* line) { expanded_.erase(itemOf(line)->path); });
    table_->setContextMenuPolicy(Qt::ActionsContextMenu);
    const auto addAction = [this](const QString& text, const QKeySequence& keys,
                                  const std::function<void(const StepItem&)>& effect) {
        table_
            ->addAction(text, keys, this,
                        [this, effect] {
                            if (const StepItem* item = itemOf(table_->currentItem())) effect(*item);
                        })
            ->setShortcutContext(Qt::WidgetShortcut);
    };
    addAction(tr("Watch"), {}, [this](const StepItem& item) { insides_.debugger().setWatched(item.path, true); });
    addAction(tr("Copy the Path"), QKeySequence::Copy,
              [](const StepItem& item) { QApplication::clipboard()->setText(QString::fromStdString(item.path)); });
}

const StepItem* ItemsPanel::itemOf(const QTreeWidgetItem* line) const {
    return line == nullptr ? nullptr : &listed_->items.at(line->data(ItemColumn::Name, Qt::UserRole).toInt());
}

void ItemsPanel::selectFirstNonFinite() {
    if (const StepItem* item = firstNonFinite(*listed_)) insides_.select(*item);
}

void ItemsPanel::list() {
    table_->clear();
    lines_.clear();
    const auto& items = listed_->items;
    std::vector<QTreeWidgetItem*> lines(items.size());
    QList<QTreeWidgetItem*> tops;
    const auto ownFrame =
        std::ranges::find_if(items, [](const StepItem& item) { return item.kind == "frame" && item.text.empty(); });
    for (size_t index = 0; index < items.size(); ++index) {
        const StepItem& item = items[index];
        if (isOfStack(item) != (kind_ == Kind::Stack)) continue;
        QTreeWidgetItem* parent = item.parent ? lines[*item.parent] : nullptr;
        auto* line = lines[index] = lines_[item.path] = new QTreeWidgetItem(parent);
        if (parent == nullptr) tops << line;
        const QString shape =
            item.dtype.empty() ? QString() : shown(formatShape(item.wholeShape.empty() ? item.shape : item.wholeShape));
        if (kind_ == Kind::Model) {
            const bool hasArguments = item.kind == "operation" && !item.text.empty();
            Table::fill(line,
                        {shown(item.label + (hasArguments ? "(" + item.text + ")" : "")), shape,
                         item.peak ? QString::number(*item.peak, 'g', *item.peak >= 1000 && *item.peak < 1e6 ? 6 : 3)
                                   : QString()});
            line->setToolTip(ItemColumn::Name,
                             toolTipOf(shown(item.path) + "\n" +
                                       shown(item.kind == "module" && !item.text.empty() ? item.text : item.kind) +
                                       (item.place ? ", " + lineOf(*item.place) : "")));
        } else {
            const QString tensor =
                shown(item.dtype) + " " + shape + (item.text.starts_with('[') ? " = " + shown(item.text) : "");
            Table::fill(line, {shown(item.label), item.kind == "frame" && item.place ? lineOf(*item.place)
                                                  : shape.isEmpty()                  ? shown(item.text)
                                                                                     : tensor});
        }
        line->setData(ItemColumn::Name, Qt::UserRole, static_cast<int>(index));
        const bool isQuiet =
            item.kind == "weight" || item.kind == "buffer" || (item.kind == "frame" && !item.text.empty());
        if (isQuiet) line->setForeground(ItemColumn::Name, theme::quietText());
        if (isNonFinite(item))
            line->setForeground(kind_ == Kind::Model ? ItemColumn::Peak : ItemColumn::Name,
                                theme::colourOf(Ink::NotANumber));
        if (item.kind == "module" || item.kind == "frame") {
            QFont bold = font();
            bold.setBold(!isQuiet);
            line->setFont(ItemColumn::Name, bold);
        }
    }
    table_->addTopLevelItems(tops);
    for (const auto& [path, line] : lines_) {
        const StepItem& item = *itemOf(line);
        if (expanded_.contains(path) || (ownFrame != items.end() && &item == &*ownFrame)) line->setExpanded(true);
        for (auto* above = line->parent(); item.layer && above != nullptr && !itemOf(above)->layer;
             above = above->parent())
            above->setExpanded(true);
    }
    toNonFinite_->setVisible(kind_ == Kind::Model && firstNonFinite(*listed_) != nullptr);
    if (!filter_->text().isEmpty()) filter();
}

void ItemsPanel::filter() {
    const QSignalBlocker quiet(table_);
    const QString wanted = filter_->text().trimmed();
    for (const auto& entry : lines_) entry.second->setHidden(!wanted.isEmpty());
    for (const auto& [path, line] : lines_) {
        if (wanted.isEmpty()) line->setExpanded(expanded_.contains(path) || line->parent() == nullptr);
        if (wanted.isEmpty() || !shown(path).contains(wanted, Qt::CaseInsensitive)) continue;
        line->setHidden(false);
        for (QTreeWidgetItem* above = line->parent(); above != nullptr; above = above->parent()) {
            above->setHidden(false);
            if (!shown(itemOf(above)->path).contains(wanted, Qt::CaseInsensitive)) above->setExpanded(true);
        }
    }
}

void ItemsPanel::present(const Moment& moment) {
    Debugger& debugger = insides_.debugger();
    const bool hasOwnStack = debugger.isLive() && debugger.isScript() && moment.record && moment.record->branch == 0;
    const bool isRecorded = kind_ == Kind::Stack && !hasOwnStack;
    auto inside = isRecorded ? recordedStack(moment) : insides_.items();
    const QString why = !isRecorded || !moment.record
                            ? insides_.whyNone()
                            : tr("The call stack and its variables show while you debug a script.");
    // The last step's tree stays, so that it does not jump while the next is read.
    const bool isComing = !inside && moment.record && !debugger.isIdle();
    table_->setEnabled(!isComing || !debugger.isRunning());
    table_->setWhyEmpty(why);
    if (isComing) return;
    if (!inside) inside = std::make_shared<StepItems>();
    if (kind_ == Kind::Stack && !isRecorded) {
        // Looking at a variable leaves the stack as it is.
        const auto item = insides_.selected();
        const std::pair source(inside, item && isOfStack(*item) ? stackOf_.second : document().selection().part());
        if (std::exchange(stackOf_, source) != source) stack_ = stackAround(*inside, source.second);
        inside = stack_;
    }
    const QSignalBlocker quiet(table_);
    if (std::exchange(listed_, inside) != inside) {
        const int scrolled = table_->verticalScrollBar()->value();
        list();
        table_->doItemsLayout();
        table_->verticalScrollBar()->setValue(scrolled);
    }
    remark_->setText(why);
    remark_->setVisible(kind_ == Kind::Model && !why.isEmpty() && !lines_.empty());
    const auto selected = lines_.find(document().selection().part());
    QTreeWidgetItem* line = selected == lines_.end() ? nullptr : selected->second;
    if (line == table_->currentItem()) return;
    table_->setCurrentItem(line);
    if (line == nullptr) return;
    if (itemOf(line)->kind == "module") line->setExpanded(true);
    for (QTreeWidgetItem* above = line->parent(); above != nullptr; above = above->parent()) above->setExpanded(true);
    table_->scrollToItem(line);
}

}  // namespace genscope::ui
