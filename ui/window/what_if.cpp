#include "ui/window/what_if.h"

#include <QComboBox>
#include <QCompleter>
#include <QFileDialog>
#include <QFormLayout>
#include <QLineEdit>
#include <QStringListModel>

#include "core/session/prefix.h"
#include "ui/widgets/text.h"
#include "ui/window/dialog_buttons.h"

namespace genscope::ui {
namespace {

const QString kBaseline = "baseline";
const QString kBranch = "branch-";

QString suggestionFor(const Edit::Kind& kind, const Edit::Parameter& parameter, const Moment& moment) {
    const std::string_view name = parameter.name;
    if (name == "row") return QString::number(moment.row);
    if (name == "head") return QString::number(moment.head);
    if (name == "layer")
        return QString::number(moment.nearestLayer(kind.name == std::string_view("zero-state")).value_or(moment.layer));
    if (name == "input") {
        const auto layer = moment.nearestLayer(false);
        return shown("attention_mask." + (layer ? moment.model().layers[*layer].mask : kRecurrent));
    }
    return *parameter.usual != 0 ? parameter.usual : "0";
}

/// Where a vector or a patch may come from. Its data is what the edit calls that.
QComboBox* sourcesFor(const Edit::Kind& kind, const Insides& insides, const Moment& moment) {
    auto* box = new QComboBox;
    box->setObjectName("from");
    for (const Branch& branch : moment.trace->branches()) {
        if (kind.lasts || branch.id == moment.trace->branch()) continue;
        box->addItem(QObject::tr("branch %1: %2").arg(branch.id).arg(shown(branch.label)),
                     kBranch + QString::number(branch.id));
    }
    if (insides.baseline().tensor)
        box->addItem(QObject::tr("the baseline: %1").arg(insides.baseline().name), kBaseline);
    box->addItem(QObject::tr("a file…"));
    return box;
}

/// A baseline is a whole tensor, and its last position is the vector.
FloatArray valuesOf(const OpenTensor& tensor, const Edit& edit, const Progress& progress) {
    TensorWindow window = wholeWindow(tensor.item().shape);
    for (size_t axis = 0; edit.kind().lasts && axis + 1 < window.size(); ++axis)
        window[axis].range.begin = window[axis].range.end - 1;
    return tensor.read(window, progress);
}

void runEdit(Insides& insides, const std::string& text, int64_t step, const QString& source, const std::string& file) {
    Debugger& debugger = insides.debugger();
    debugger.stepper().pause();
    debugger.whenLive([=, &debugger, baseline = insides.baseline().tensor] {
        debugger.withSession(
            QObject::tr("Reading the edit"),
            [=, &debugger](LiveSession& live, const Progress& progress) -> Worker::Completion {
                Edit edit(text);
                if (source == kBaseline) {
                    edit = {text, valuesOf(*baseline, edit, progress)};
                } else if (source.startsWith(kBranch)) {
                    const Place other{source.mid(kBranch.size()).toLongLong(), step};
                    if (!TraceReader(live.path(), other.branch).steps().numbers().contains(step))
                        edit.refuse("that branch has no step " + std::to_string(step));
                    edit = {text, OpenTensor(live.target(), other, edit.word("part"), progress).whole(progress)};
                } else if (edit.kind().takesValues) {
                    edit = {text, readArray(file)};
                }
                return [=, &debugger] {
                    debugger.document().selectStep(step - 1);
                    debugger.stepper().stepEdited(edit);
                };
            });
    });
}

class WhatIfDialog : public QDialog {
public:
    WhatIfDialog(Insides& insides, QWidget* parent, std::string_view wanted) : QDialog(parent), insides_(insides) {
        setWindowTitle(tr("What If"));
        auto* layout = new QVBoxLayout(this);
        kinds_->setObjectName("editKind");
        steps_->setObjectName("editedStep");
        kinds_->setMaxVisibleItems(static_cast<int>(Edit::kinds().size()));
        for (const Edit::Kind& kind : Edit::kinds()) kinds_->addItem(kind.help);
        for (QWidget* widget : std::initializer_list<QWidget*>{steps_, kinds_}) layout->addWidget(widget);
        layout->addLayout(form_);
        layout->addWidget(caveat_);
        layout->addStretch();
        addButtons(*this, *layout, tr("Step"));
        connect(kinds_, &QComboBox::currentIndexChanged, this, &WhatIfDialog::fillForm);
        connect(&insides.debugger(), &Debugger::changed, this, &WhatIfDialog::offerParts, Qt::QueuedConnection);
        if (wanted.empty() && !part_.isEmpty()) wanted = "silence-part";
        for (int index = 0; index < kinds_->count(); ++index) {
            if (Edit::kinds()[index].name == wanted) kinds_->setCurrentIndex(index);
        }
        fillForm();
    }

    void run() {
        std::string text = kind().name;
        const auto* sources = findChild<QComboBox*>("from");
        const QString source = sources != nullptr ? sources->currentData().toString() : QString();
        QString file;
        if (sources != nullptr && source.isEmpty()) {
            file = QFileDialog::getOpenFileName(parentWidget(), tr("The Values for the Edit"));
            if (file.isEmpty()) return;
        }
        for (const QLineEdit* field : findChildren<QLineEdit*>())
            text += (" " + field->objectName() + "=" + field->text().trimmed()).toStdString();
        if (sources != nullptr)
            text += " from=" + (source.isEmpty() ? QFileInfo(file).fileName() : source).toStdString();
        runEdit(insides_, text, steps_->currentData().toLongLong(), source, pathOf(file));
    }

private:
    const Edit::Kind& kind() const { return Edit::kinds()[kinds_->currentIndex()]; }

    void offerSteps() {
        const int64_t selected = moment_.step();
        const bool silencesRow = kind().name == std::string_view("silence-row");
        const auto fed =
            silencesRow && selected >= 0 ? lastFeedOfEmbeddings(*moment_.trace, selected, moment_.row) : std::nullopt;
        steps_->clear();
        steps_->addItem(tr("Run step %1 on a new branch, with this change:").arg(selected + 1),
                        static_cast<qlonglong>(selected + 1));
        if (selected < 0) return;
        const int64_t again = fed.value_or(selected);
        steps_->addItem(tr("Run step %1 again on a new branch, with this change:").arg(again),
                        static_cast<qlonglong>(again));
        if (fed || kind().lasts || kind().takesValues) steps_->setCurrentIndex(1);
    }

    void fillForm() {
        offerSteps();
        while (form_->rowCount() > 0) form_->removeRow(0);
        for (const Edit::Parameter& parameter : kind().parameters) {
            const QString label = parameter.help + QString(":");
            if (parameter.name == std::string_view("from")) {
                form_->addRow(tr("Its values come from:"), sourcesFor(kind(), insides_, moment_));
                continue;
            }
            const bool isPart = parameter.name == std::string_view("part");
            auto* field = new QLineEdit(isPart ? part_ : suggestionFor(kind(), parameter, moment_));
            field->setObjectName(parameter.name);
            field->setMinimumWidth(240);
            form_->addRow(isPart ? tr("The module:") : label, field);
            if (!isPart) continue;
            field->setCompleter(new QCompleter(parts_, field));
            field->completer()->setFilterMode(Qt::MatchContains);
        }
        caveat_->setVisible(moment_.model().positions == "none" && std::string_view(kind().name).ends_with("position"));
        offerParts();
    }

    /// The modules' names are known once the step has been read.
    void offerParts() {
        auto* field = findChild<QLineEdit*>("part");
        const auto inside = field != nullptr && parts_->rowCount() == 0 ? insides_.items() : nullptr;
        if (!inside) return;
        QStringList names;
        for (const StepItem& item : inside->items) {
            if (item.kind != "module" || item.dtype.empty()) continue;
            names << shown(item.path);
            if (item.layer == moment_.layer && field->text().isEmpty()) field->setText(names.back());
        }
        parts_->setStringList(names);
    }

    QString selectedModule() const {
        const QString path = shown(insides_.debugger().document().selection().part());
        return path.startsWith("frame ") ? QString() : path.section('/', 0, 0);
    }

    Insides& insides_;
    Moment moment_ = insides_.debugger().document().moment();
    QString part_ = selectedModule();
    QComboBox* steps_ = new QComboBox;
    QComboBox* kinds_ = new QComboBox;
    QFormLayout* form_ = new QFormLayout;
    QLabel* caveat_ = plainLabel(tr("This model uses no positions, so that will change nothing."));
    QStringListModel* parts_ = new QStringListModel(this);
};

}  // namespace

void askWhatIf(Insides& insides, QWidget* parent, std::string_view kind) {
    WhatIfDialog dialog(insides, parent, kind);
    if (dialog.exec() == QDialog::Accepted) dialog.run();
}

}  // namespace genscope::ui
