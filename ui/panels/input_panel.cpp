#include "ui/panels/input_panel.h"

#include <QComboBox>
#include <QGridLayout>
#include <QInputDialog>
#include <QListWidget>
#include <QMenu>
#include <QToolButton>

#include "core/base/log.h"
#include "core/io/chat_template.h"
#include "core/trace/describe.h"
#include "ui/panels/settings_notice.h"
#include "ui/widgets/shortcut_guard.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"
#include "ui/widgets/typing_field.h"

namespace genscope::ui {
namespace {

constexpr size_t kMostFedListed = 200;

QString labelOf(const Segment& segment, const std::string& role) {
    constexpr int kLongest = 300;
    const QString text = segment.kind == Segment::Kind::Embeddings
                             ? shown((segment.source.empty() ? "embeddings" : segment.source) + " (" +
                                     countOf(lengthOf(segment), "row") + ")")
                             : shown(describeSegment(segment));
    return (segment.row > 0 ? QObject::tr("row %1: ").arg(segment.row) : QString()) +
           (role.empty() ? QString() : shown(role + ": ")) + text.left(kLongest);
}

/// A damaged file costs only what it would have offered.
template <typename Result>
Result readOrWarn(Result (*read)(const Path&), const std::string& folder) {
    try {
        return folder.empty() ? Result() : read(folder);
    } catch (const InputError& error) {
        log::warn(error.what());
        return {};
    }
}

Ink inkOf(const Segment& segment) {
    return segment.kind == Segment::Kind::Embeddings ? Ink::Embedding : Ink::Prompt;
}

}  // namespace

InputPanel::InputPanel(Debugger& debugger, QAction* addEmbeddings)
    : Panel(debugger.document()),
      debugger_(debugger),
      list_(new QListWidget),
      notice_(new SettingsNotice(debugger)),
      typed_(new TypingField),
      role_(new QComboBox),
      add_(new QToolButton),
      controls_(new QGridLayout) {
    list_->setFrameShape(QFrame::NoFrame);
    list_->setDragDropMode(QAbstractItemView::InternalMove);
    list_->setHorizontalScrollBarPolicy(Qt::ScrollBarAlwaysOff);
    list_->setContextMenuPolicy(Qt::ActionsContextMenu);
    list_->setIconSize({16, 16});
    typed_->setToolTip(
        tr("Shift+Enter starts a new line. Within a turn, and in plain text, what you type is appended to the previous "
           "input with no space added"));
    auto* menu = new QMenu(this);
    menu->addAction(tr("As &Text"), this, [this] { addTyped(Segment::Kind::Text, false); });
    menu->addAction(tr("As Token &Ids (1,2,3)"), this, [this] { addTyped(Segment::Kind::Ids, false); });
    menu->addAction(tr("As a New &Row of the Batch"), this, [this] { addTyped(Segment::Kind::Text, true); });
    menu->addSeparator();
    menu->addAction(addEmbeddings);
    add_->setText(tr("Add "));
    add_->setMenu(menu);
    add_->setPopupMode(QToolButton::InstantPopup);
    controls_->addWidget(role_, 1, 0);
    controls_->addWidget(add_, 1, 1, Qt::AlignBottom);
    controls_->setColumnStretch(0, 1);
    column().addWidget(list_, 1);
    column().addWidget(notice_);
    column().addLayout(controls_);
    addEntryActions();
    addRoles();
    offerChat(false);
    showPrompt();
    new ShortcutGuard(this);
    connect(&reader_, &Worker::finished, this, &InputPanel::readModel);
    connect(typed_, &TypingField::submitted, this, [this] { addTyped(Segment::Kind::Text, false); });
    connect(list_, &QListWidget::itemDoubleClicked, this, [this] { editEntry(currentEntry()); });
    connect(list_->model(), &QAbstractItemModel::rowsMoved, this, &InputPanel::takeOrder, Qt::QueuedConnection);
    connect(&debugger.inputs(), &InputList::changed, this, &InputPanel::rebuild);
}

void InputPanel::startTyping() {
    typed_->setFocus();
}

void InputPanel::addEntryActions() {
    const auto add = [this](const QString& text, const QKeySequence& key, const std::function<void(int)>& effect) {
        list_
            ->addAction(text, key, this,
                        [=, this] {
                            if (currentEntry() >= 0) effect(currentEntry());
                        })
            ->setShortcutContext(Qt::WidgetShortcut);
    };
    add(tr("Edit…"), Qt::Key_Return, [this](int entry) { editEntry(entry); });
    add(tr("Move Up"), Qt::CTRL | Qt::Key_Up, [this](int entry) { moveEntry(entry, -1); });
    add(tr("Move Down"), Qt::CTRL | Qt::Key_Down, [this](int entry) { moveEntry(entry, 1); });
    add(tr("Remove"), Qt::Key_Delete, [this](int entry) {
        InputList::Entries entries = debugger_.inputs().entries();
        entries.erase(entries.begin() + entry);
        debugger_.inputs().change(tr("Remove Input"), entries);
    });
}

void InputPanel::addRoles() {
    auto* menu = new QMenu(tr("Role"), this);
    for (const auto& [name, role] : {std::pair{tr("System"), role::kSystem},
                                     {tr("User"), role::kUser},
                                     {tr("Assistant"), role::kAssistant},
                                     {tr("Plain"), ""}}) {
        role_->addItem(name, role);
        menu->addAction(name, this, [this, role = role] {
            if (currentEntry() < 0) return;
            const auto old = debugger_.inputs().entries()[currentEntry()];
            Segment changed = *old;
            changed.role = role;
            replaceEntry(old, changed);
        });
    }
    roleAction_ = menu->menuAction();
    list_->addAction(roleAction_);
    role_->setObjectName("role");
    role_->setToolTip(tr(
        "The role of the message that you type. Turns go through the model's chat template, and plain text does not"));
    connect(role_, &QComboBox::currentIndexChanged, this, &InputPanel::showPrompt);
    connect(role_, &QComboBox::activated, this, &InputPanel::startTyping);
}

void InputPanel::readModel() {
    const TraceReader* trace = document().trace();
    const std::string folder = trace != nullptr && trace->models().contains(0) ? trace->model().path : "";
    const std::string named = debugger_.host()->nameOf(folder);
    if (reader_.isBusy() || std::exchange(modelRead_, named) == named) return;
    reader_.start({}, [this, model = folder, host = debugger_.host()](const Progress& progress) -> Worker::Completion {
        const std::string here = host->settingsOf(model, false, progress);
        return [this, chats = readOrWarn(hasChatTemplate, here), config = readOrWarn(GenerationConfig::read, here)] {
            offerChat(chats);
            notice_->setConfig(config);
        };
    });
}

void InputPanel::offerChat(bool offers) {
    // What is added to a program's own sequence is seldom a new conversation.
    role_->setCurrentIndex(role_->findData(offers && !debugger_.isScript() ? role::kUser : ""));
    role_->setVisible(offers);
    roleAction_->setVisible(offers);
    // Turns are longer, and there are more of them.
    controls_->removeWidget(typed_);
    controls_->addWidget(typed_, offers ? 0 : 1, 0, 1, offers ? 2 : 1);
    list_->setMinimumHeight(offers ? 80 : 40);
    std::vector<Segment> waiting = debugger_.inputs().segments();
    if (offers || !needsTemplate(waiting)) return;
    // They were typed for another model.
    for (Segment& segment : waiting) segment.role.clear();
    debugger_.inputs().reset(waiting);
}

void InputPanel::showPrompt() {
    const bool isTurn = !role_->currentData().toString().isEmpty();
    typed_->setPlaceholderText(!debugger_.canGoOn() && document().trace() != nullptr
                                   ? tr("This trace cannot be continued")
                               : isTurn ? tr("Type a turn, press Enter")
                                        : tr("Type text, press Enter"));
}

int InputPanel::currentEntry() const {
    const QListWidgetItem* item = list_->currentItem();
    return item != nullptr && item->data(Qt::UserRole).isValid() ? item->data(Qt::UserRole).toInt() : -1;
}

void InputPanel::addTyped(Segment::Kind kind, bool inNewRow) {
    if (typed_->text().isEmpty()) return typed_->setFocus();
    const auto& entries = debugger_.inputs().entries();
    const Moment& moment = document().moment();
    const int64_t lastRow =
        std::max(entries.empty() ? -1 : entries.back()->row, moment.record ? moment.record->rows - 1 : -1);
    Segment segment{.kind = kind,
                    .row = inNewRow        ? lastRow + 1
                           : moment.record ? moment.row
                                           : std::max<int64_t>(lastRow, 0)};
    const std::string text = typed_->text().toStdString();
    const auto target = debugger_.target();
    if (kind == Segment::Kind::Text) segment.role = role_->currentData().toString().toStdString();
    // A turn is tokenized in Python, which reads more kinds of tokenizer.
    if (target && !target->info().hasTokenizer && segment.role.empty()) segment.kind = Segment::Kind::Ids;
    try {
        if (segment.kind == Segment::Kind::Ids) segment.ids = parseIds(text);
    } catch (const InputError& error) {
        Q_EMIT failed(shown(error.what()) +
                      (kind == segment.kind ? QString() : tr(". This model has no tokenizer, so it takes only ids.")));
        return;
    }
    if (segment.kind == Segment::Kind::Text) segment.text = text;
    if (!segment.role.empty()) role_->setCurrentIndex(role_->findData(role::kUser));
    debugger_.inputs().add(std::move(segment));
    typed_->clear();
}

void InputPanel::editEntry(int entry) {
    if (entry < 0) return;
    const auto old = debugger_.inputs().entries()[entry];
    if (old->kind == Segment::Kind::Embeddings) return Q_EMIT embeddingsActivated(entry);
    const bool isText = old->kind == Segment::Kind::Text;
    bool accepted = false;
    const QString text = QInputDialog::getMultiLineText(
        this, tr("Edit Input"), isText ? tr("Text:") : tr("Token ids:"),
        QString::fromStdString(isText ? old->text : describeSegment(*old).substr(4)), &accepted);
    if (!accepted) return;
    try {
        const std::string typed = text.toStdString();
        const Segment edited{.kind = old->kind,
                             .row = old->row,
                             .text = isText ? typed : "",
                             .ids = isText ? std::vector<int64_t>() : parseIds(typed),
                             .role = old->role};
        replaceEntry(old, edited);
    } catch (const InputError& error) {
        Q_EMIT failed(shown(error.what()));
    }
}

void InputPanel::replaceEntry(const std::shared_ptr<const Segment>& old, const Segment& segment) {
    InputList::Entries entries = debugger_.inputs().entries();
    std::ranges::replace(entries, old, std::make_shared<const Segment>(segment));
    debugger_.inputs().change(tr("Edit Input"), entries);
}

void InputPanel::moveEntry(int entry, int by) {
    InputList::Entries entries = debugger_.inputs().entries();
    if (!Range{0, std::ssize(entries)}.contains(entry + by) || entries[entry]->row != entries[entry + by]->row) return;
    const int line = list_->currentRow();
    std::swap(entries[entry], entries[entry + by]);
    debugger_.inputs().change(tr("Move Input"), entries);
    list_->setCurrentRow(line + by);
}

void InputPanel::takeOrder() {
    InputList::Entries entries;
    for (int line = 0; line < list_->count(); ++line) {
        const QVariant entry = list_->item(line)->data(Qt::UserRole);
        if (entry.isValid()) entries.push_back(debugger_.inputs().entries().at(entry.toInt()));
    }
    debugger_.inputs().change(tr("Move Input"), entries);
    rebuild();
}

void InputPanel::rebuild() {
    list_->clear();
    const auto add = [this](const QString& text, Ink ink, const QString& help) {
        auto* item = new QListWidgetItem(theme::swatch(ink), text, list_);
        item->setToolTip(toolTipOf(text + "\n" + help));
        return item;
    };
    for (size_t index = 0; index < fed_.size(); ++index) {
        const auto& [step, text] = fed_[index];
        if (step > stepShown_ && !debugger_.inputs().entries().empty()) break;
        QListWidgetItem* item =
            add(tr("step %1: ").arg(step) + text, fedInks_[index], tr("Already fed. Reset, or go back, to change it."));
        item->setFlags(Qt::ItemIsEnabled);
        QFont font = item->font();
        font.setItalic(true);  // a colour of its own would not follow the theme
        item->setFont(font);
    }
    std::vector<const Segment*> waiting;
    for (const auto& segment : debugger_.inputs().entries()) waiting.push_back(segment.get());
    const std::vector<std::string> roles = rolesOf(waiting);
    for (int entry = 0; entry < std::ssize(waiting); ++entry) {
        const QString help =
            debugger_.inputs().isSample()
                ? tr("This is a sample. The first input that you add replaces it.")
                : tr("The next step feeds it. Drag to move it, double-click to edit it, Delete to remove it.");
        add(labelOf(*waiting[entry], roles[entry]), inkOf(*waiting[entry]), help)->setData(Qt::UserRole, entry);
    }
    list_->scrollToBottom();
}

void InputPanel::present(const Moment& moment) {
    const bool goesOn = debugger_.canGoOn();
    typed_->setEnabled(goesOn);
    add_->setEnabled(goesOn);
    role_->setEnabled(goesOn);
    showPrompt();
    readModel();
    if (!moment.trace) return;
    const bool isOther = fedFrom_.lock() != moment.trace;
    if (isOther) {
        fed_.clear();
        fedInks_.clear();
        stepsRead_ = 0;
    }
    fedFrom_ = moment.trace;
    const size_t known = fed_.size();
    const int64_t steps = std::ssize(moment.trace->steps());
    try {
        for (const PlacedSegment& placed :
             goesOn ? moment.trace->segments({stepsRead_, steps}) : std::vector<PlacedSegment>()) {
            if (fed_.size() == kMostFedListed) break;
            if (placed.segment.role == role::kTemplate) continue;
            fed_.emplace_back(placed.step, labelOf(placed.segment, placed.segment.role));
            fedInks_.push_back(inkOf(placed.segment));
        }
    } catch (const InputError& error) {
        Q_EMIT failed(shown(error.what()));
    }
    stepsRead_ = steps;
    const bool moved =
        std::exchange(stepShown_, moment.step()) != moment.step() && !debugger_.inputs().entries().empty();
    if (isOther || fed_.size() != known || moved) rebuild();
}

}  // namespace genscope::ui
