#include "ui/panels/workbench_panel.h"

#include <QCheckBox>
#include <QComboBox>
#include <QFileDialog>
#include <QInputDialog>
#include <QMenu>
#include <QPushButton>
#include <QRandomGenerator>
#include <QSpinBox>
#include <QStandardItemModel>
#include <QToolButton>

#include "core/io/npy.h"
#include "ui/widgets/embedding_table.h"

namespace genscope::ui {
namespace {

struct Nearest {
    std::vector<TopK> tokens;
    TokenPieces pieces;
    std::string whyNone;
};

/// For the rows that the table lists.
Nearest nearestTo(const FloatArray& rows, Target* target, const Progress& progress) {
    const int64_t width = rows.shape[1];
    if (target == nullptr || target->info().model.width != width) return {.whyNone = "the model is not loaded"};
    const int64_t count = std::min(rows.shape[0], EmbeddingTable::kMostRows);
    try {
        Nearest nearest{target->nearestTokens(
            {{count, width}, {rows.values.begin(), rows.values.begin() + count * width}}, 3, progress)};
        std::vector<int64_t> ids;
        for (const TopK& row : nearest.tokens) ids.insert(ids.end(), row.ids.begin(), row.ids.end());
        nearest.pieces = target->pieces(ids);
        return nearest;
    } catch (const InputError& error) {
        return {.whyNone = error.cause()};
    }
}

Recipe wholeOf(const std::shared_ptr<const Segment>& segment, const Path& file = {}) {
    return {segment, file, {0, lengthOf(*segment)}};
}

}  // namespace

WorkbenchPanel::WorkbenchPanel(Debugger& debugger)
    : Panel(debugger.document()),
      debugger_(debugger),
      controls_(new QWidget),
      tensor_(new QComboBox),
      first_(new QSpinBox),
      last_(new QSpinBox),
      matches_(new QCheckBox(tr("model's length"))),
      factor_(new QDoubleSpinBox),
      again_(new QPushButton(tr("Feed Again"))),
      table_(new EmbeddingTable) {
    tensor_->setObjectName("tensor");
    tensor_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
    tensor_->setToolTip(tr("The tensors in the file, with their types and shapes"));
    again_->setToolTip(tr("A step has already fed these rows. Make an editable copy for the next step to feed"));
    table_->setWhyEmpty(
        tr("Drop an embedding file on the window, or make a prefix under Actions, to see it here before it is fed."));
    auto* top = new QHBoxLayout;
    top->addWidget(tensor_, 1);
    top->addWidget(again_);
    top->addWidget(actions_ = makeMenuButton());
    column().addLayout(top);
    column().addWidget(makeControls());
    column().addWidget(table_, 1);
    connect(tensor_, &QComboBox::activated, this, &WorkbenchPanel::pickTensor);
    connect(again_, &QPushButton::clicked, this, &WorkbenchPanel::feedAgain);
    connect(&debugger.document(), &Document::momentChanged, this, &WorkbenchPanel::forgetFed);
    connect(&debugger.inputs(), &InputList::changed, this, &WorkbenchPanel::followInputs);
    connect(&debugger, &Debugger::embeddingsAdded, this, [this](const QString& file) {
        if (entry_) recipes_[entry_].file = pathOf(file);
    });
    connect(&worker_, &Worker::failed, this, &WorkbenchPanel::failed);
    connect(&worker_, &Worker::finished, this, &WorkbenchPanel::study);
    showRecipe();
}

QWidget* WorkbenchPanel::makeControls() {
    auto* line = new QHBoxLayout(controls_);
    line->setContentsMargins(0, 0, 0, 0);
    const auto add = [&](const QString& label, QWidget* control, const char* name, const QString& help) {
        control->setObjectName(name);
        control->setToolTip(help);
        if (!label.isEmpty()) line->addWidget(new QLabel(label));
        line->addWidget(control);
    };
    add(tr("Rows"), first_, "firstRow", tr("The first row to feed"));
    add(tr("to"), last_, "lastRow", tr("The last row to feed"));
    line->addStretch();
    add({}, matches_, "matchLength", tr("Rescale each row to the typical norm of the model's own embeddings"));
    add("×", factor_, "factor", tr("Multiply every value by this"));
    factor_->setRange(0, 9999);
    factor_->setDecimals(3);
    connect(first_, &QSpinBox::valueChanged, this, &WorkbenchPanel::takeControls);
    connect(last_, &QSpinBox::valueChanged, this, &WorkbenchPanel::takeControls);
    connect(factor_, &QDoubleSpinBox::valueChanged, this, &WorkbenchPanel::takeControls);
    connect(matches_, &QCheckBox::toggled, this, &WorkbenchPanel::takeControls);
    return controls_;
}

QWidget* WorkbenchPanel::makeMenuButton() {
    auto* menu = new QMenu(this);
    const auto add = [&](const char* name, const QString& text, const std::function<void()>& effect) {
        QAction* action = menu->addAction(text, this, effect);
        action->setObjectName(name);
        return action;
    };
    QAction* place = add("inPlaceOf", tr("Put in Place of a &Placeholder…"), [this] { replacePlaceholder(); });
    QAction* write = add("saveEmbeddings", tr("&Save as .npy…"), [this] { save(); });
    menu->addSeparator();
    add("fromText", tr("Make a Prefix from &Text…"), [this] {
        const std::string text =
            QInputDialog::getText(this, tr("Prefix from Text"), tr("Each token becomes a row:")).toStdString();
        if (!text.empty())
            make([text](Target& target) {
                return Segment{
                    .kind = Segment::Kind::Embeddings, .source = "from text", .embeddings = target.embed(text)};
            });
    });
    add("fromNoise", tr("Make a Prefix from &Noise…"), [this] {
        bool accepted = false;
        const int rows = QInputDialog::getInt(this, tr("Prefix from Noise"), tr("Rows:"), 1, 1, 4096, 1, &accepted);
        if (accepted)
            make([rows](Target& target) {
                return prefixFromNoise(target.info().model, rows, QRandomGenerator::global()->generate());
            });
    });
    connect(menu, &QMenu::aboutToShow, this, [=, this] {
        place->setEnabled(entry_ && !fedInto_);
        write->setEnabled(entry_ != nullptr);
    });
    auto* button = new QToolButton;
    button->setText(tr("Actions "));
    button->setMenu(menu);
    button->setPopupMode(QToolButton::InstantPopup);
    return button;
}

/// With none waiting, it shows the rows that the trace has fed, which may be a stranger's.
void WorkbenchPanel::present(const Moment& moment) {
    for (QWidget* control : std::initializer_list<QWidget*>{again_, actions_}) control->setEnabled(debugger_.canGoOn());
    const auto prefix = entry_ && !fedInto_ ? nullptr : fed_.of(moment);
    if (!prefix || (entry_ && entry_->embeddings == prefix->segment().embeddings)) return;
    entry_ = std::make_shared<const Segment>(prefix->segment());
    recipes_[entry_] = wholeOf(std::make_shared<const Segment>(*entry_));
    fedInto_ = moment.trace->path();
    showRecipe();
}

void WorkbenchPanel::followInputs() {
    std::erase_if(recipes_, [](const auto& known) { return known.first.expired(); });
    const auto& entries = debugger_.inputs().entries();
    Entry next = std::ranges::count(entries, entry_) > 0 ? entry_ : nullptr;
    bool isNew = false;
    for (const Entry& entry : entries) {
        if (entry->kind != Segment::Kind::Embeddings) continue;
        // A copy, so that the recipe does not keep its own key alive.
        const bool isUnknown = !recipes_.contains(entry);
        if (isUnknown) recipes_[entry] = wholeOf(std::make_shared<const Segment>(*entry));
        if (isUnknown || !next) next = entry;
        isNew = isNew || isUnknown;
    }
    const bool hasLeft = entry_ && !fedInto_ && !next;
    // A step takes its segments while it is under way, and leaves nothing to undo.
    if (hasLeft && debugger_.worker().isBusy() && debugger_.inputs().undoStack().count() == 0)
        fedInto_ = document().trace()->path();
    if (next) fedInto_.reset();
    if (!fedInto_) entry_ = next;
    showRecipe();
    if (isNew || hasLeft) Q_EMIT occupied(isNew);
}

void WorkbenchPanel::forgetFed() {
    if (!fedInto_ || fedInto_ == document().trace()->path()) return;
    fedInto_.reset();
    entry_.reset();
    showRecipe();
}

void WorkbenchPanel::feedAgain() {
    const Recipe recipe = recipes_.at(entry_);
    InputList::Entries entries = debugger_.inputs().entries();
    entries.push_back(std::make_shared<const Segment>(*entry_));
    recipes_[entries.back()] = recipe;
    debugger_.inputs().change(tr("Feed Again"), entries);
}

void WorkbenchPanel::showEntry(int index) {
    entry_ = debugger_.inputs().entries().at(index);
    showRecipe();
    Q_EMIT occupied(true);
}

void WorkbenchPanel::showRecipe() {
    controls_->setVisible(entry_ != nullptr);
    controls_->setEnabled(!fedInto_);
    tensor_->setEnabled(entry_ && !fedInto_);
    again_->setVisible(fedInto_.has_value());
    if (std::exchange(listed_, entry_) == entry_ && entry_) return;
    studied_.reset();
    table_->clear();
    tensor_->clear();
    if (!entry_) return;
    const Recipe& recipe = recipes_.at(entry_);
    tensor_->addItem(shown(recipe.original->source + ": " + formatShape(recipe.original->embeddings.shape)));
    showControls(recipe);
    const double usual = document().trace() != nullptr ? document().trace()->model().embeddingNorm : 0;
    matches_->setEnabled(usual > 0);
    table_->list(entry_->embeddings, recipe.rows.begin, usual);
    QMetaObject::invokeMethod(this, &WorkbenchPanel::study, Qt::QueuedConnection);
}

void WorkbenchPanel::showControls(const Recipe& recipe) {
    const std::array quiet{QSignalBlocker(first_), QSignalBlocker(last_), QSignalBlocker(matches_),
                           QSignalBlocker(factor_)};
    // Setting a value anew would reformat what is being typed.
    const auto set = [](auto* box, auto value) {
        if (box->value() != value) box->setValue(value);
    };
    first_->setRange(0, static_cast<int>(recipe.rows.end - 1));
    last_->setRange(static_cast<int>(recipe.rows.begin), static_cast<int>(lengthOf(*recipe.original) - 1));
    set(first_, static_cast<int>(recipe.rows.begin));
    set(last_, static_cast<int>(recipe.rows.end - 1));
    set(factor_, recipe.factor);
    matches_->setChecked(recipe.length.has_value());
}

void WorkbenchPanel::study() {
    if (!entry_ || entry_ == studied_ || worker_.isBusy()) return;
    studied_ = entry_;
    const Recipe recipe = recipes_.at(entry_);
    worker_.start(
        {},
        [this, recipe, entry = entry_, target = debugger_.target()](const Progress& progress) -> Worker::Completion {
            const int64_t width = entry->embeddings.shape[1];
            const auto tensors = recipe.file.empty() ? std::vector<TensorSummary>() : listTensors(recipe.file, width);
            return [=, this, nearest = nearestTo(entry->embeddings, target.get(), progress)] {
                if (entry != entry_) return;
                offerTensors(recipe, tensors);
                table_->showNearest(nearest.tokens, nearest.pieces);
                if (!nearest.whyNone.empty()) table_->showWhyNoNearest(nearest.whyNone);
            };
        });
}

void WorkbenchPanel::offerTensors(const Recipe& recipe, const std::vector<TensorSummary>& tensors) {
    if (!tensors.empty()) tensor_->clear();
    const std::string file = recipe.file.filename().string();
    for (const TensorSummary& tensor : tensors) {
        const std::string name = file + (tensor.key.empty() ? "" : ":" + tensor.key);
        tensor_->addItem(shown(name + "  " + tensor.typeName + " " + formatShape(tensor.shape)),
                         QString::fromStdString(tensor.key));
        QStandardItem* item = dynamic_cast<QStandardItemModel&>(*tensor_->model()).item(tensor_->count() - 1);
        item->setEnabled(tensor.whyUnfit.empty());
        item->setToolTip(tensor.whyUnfit.empty() ? QString() : toolTipOf(shown(tensor.whyUnfit)));
        const bool isOnlyFit = tensor.whyUnfit.empty() && recipe.original->source == file;
        if (name == recipe.original->source || isOnlyFit) tensor_->setCurrentIndex(tensor_->count() - 1);
    }
}

void WorkbenchPanel::replaceEntry(const Recipe& recipe) {
    const auto cooked = std::make_shared<const Segment>(recipe.cook(entry_->row));
    InputList::Entries entries = debugger_.inputs().entries();
    std::ranges::replace(entries, entry_, cooked);
    recipes_[entry_ = cooked] = recipe;
    debugger_.inputs().change(tr("Change Embeddings"), entries);
}

void WorkbenchPanel::takeControls() {
    if (!entry_ || fedInto_) return;
    Recipe recipe = recipes_.at(entry_);
    recipe.rows = {first_->value(), last_->value() + 1};
    recipe.factor = factor_->value();
    recipe.length = matches_->isChecked() ? std::optional(document().trace()->model().embeddingNorm) : std::nullopt;
    // A box gives its value again when it loses the focus.
    if (recipe != recipes_.at(entry_)) replaceEntry(recipe);
}

void WorkbenchPanel::pickTensor() {
    if (!entry_ || tensor_->count() < 2) return;
    debugger_.enqueue([this, entry = entry_, file = recipes_.at(entry_).file,
                       key = tensor_->currentData().toString().toStdString()] {
        debugger_.worker().start(tr("Reading"), [=, this](const Progress&) -> Worker::Completion {
            return [=, this,
                    rows = std::make_shared<const Segment>(readEmbeddings({file, key}, entry->embeddings.shape[1]))] {
                if (entry == entry_ && !fedInto_) replaceEntry(wholeOf(rows, file));
            };
        });
    });
}

void WorkbenchPanel::make(const std::function<Segment(Target&)>& maker) {
    debugger_.whenLive([=, this] {
        debugger_.withSession(tr("Making a prefix"),
                              [=, this](LiveSession& live, const Progress&) -> Worker::Completion {
                                  return [this, segment = maker(*live.target())]() mutable {
                                      segment.row = document().moment().row;
                                      debugger_.inputs().add(std::move(segment));
                                  };
                              });
    });
}

void WorkbenchPanel::replacePlaceholder() {
    const QString placeholder =
        QInputDialog::getText(this, tr("Placeholder"), tr("The text, or the token id, that these rows stand in for:"),
                              QLineEdit::Normal, "<audio>");
    if (placeholder.isEmpty() || !entry_) return;
    debugger_.enqueue([=, this, entry = entry_] {
        debugger_.inputs().change(tr("Replace Placeholder"),
                                  inPlaceOf(debugger_.inputs().entries(), entry, placeholder.toStdString()));
    });
}

void WorkbenchPanel::save() {
    const QString name = QFileDialog::getSaveFileName(this, tr("Save Embeddings"), "prefix.npy", tr("NumPy (*.npy)"));
    if (name.isEmpty() || !entry_) return;
    debugger_.enqueue([this, name, entry = entry_] {
        debugger_.worker().start(tr("Saving"), [=](const Progress&) {
            writeNpy(pathOf(name), entry->embeddings);
            return Worker::Completion();
        });
    });
}

}  // namespace genscope::ui
