#include "ui/window/step_dialogs.h"

#include <QCheckBox>
#include <QFormLayout>
#include <QInputDialog>
#include <QLineEdit>
#include <QRegularExpressionValidator>

#include "ui/widgets/text.h"
#include "ui/window/dialog_buttons.h"

namespace genscope::ui {

void askForBreakpoints(Debugger& debugger, QWidget* parent) {
    const Breakpoints& old = debugger.stepper().breakpoints();
    QDialog dialog(parent);
    dialog.setWindowTitle(QObject::tr("Breakpoints"));
    auto* layout = new QVBoxLayout(&dialog);
    auto* form = new QFormLayout;
    layout->addWidget(plainLabel(QObject::tr("Run stops after any step that meets one of these conditions.")));
    layout->addLayout(form);
    const auto addSwitch = [&](const char* name, const QString& label, bool on) {
        auto* box = new QCheckBox(label);
        box->setObjectName(name);
        box->setChecked(on);
        form->addRow(box);
        return box;
    };
    const auto addField = [&](const char* name, const QString& label, const QString& value, const char* pattern) {
        auto* field = new QLineEdit(value);
        field->setObjectName(name);
        field->setPlaceholderText(QObject::tr("off"));
        field->setValidator(new QRegularExpressionValidator(QRegularExpression(pattern), field));
        form->addRow(label, field);
        return field;
    };
    const auto textOf = [](const auto& number) { return number ? QString::number(*number) : QString(); };
    const QCheckBox* finding = addSwitch("finding", QObject::tr("A &rule fires"), old.onFinding);
    const QCheckBox* nonFinite = addSwitch("nonFinite", QObject::tr("A &NaN or an infinity appears"), old.onNonFinite);
    const QLineEdit* step = addField("step", QObject::tr("The &step is:"), textOf(old.step), R"(\d{0,12})");
    const QLineEdit* text =
        addField("text", QObject::tr("This &text is written:"), QString::fromStdString(old.text), ".*");
    const QLineEdit* token =
        addField("token", QObject::tr("This token &id is chosen:"), textOf(old.token), R"(\d{0,12})");
    constexpr const char* kNumber = R"(\d*\.?\d*(e[-+]?\d{1,2})?)";
    const QLineEdit* probability = addField("probability", QObject::tr("The chosen token's &probability is below:"),
                                            textOf(old.probability), R"(0?\.?\d*|1)");
    const QLineEdit* output =
        addField("layerNorm", QObject::tr("A &layer's output has a norm above:"), textOf(old.layerNorm), kNumber);
    const QLineEdit* norm =
        addField("norm", QObject::tr("A &head's SSM state has a norm above:"), textOf(old.stateNorm), kNumber);
    addButtons(dialog, *layout, QObject::tr("OK"));
    if (dialog.exec() != QDialog::Accepted) return;
    const auto limitIn = [](const QLineEdit* field) {
        bool isSet = false;
        const double limit = field->text().toDouble(&isSet);
        return isSet ? std::optional(limit) : std::nullopt;
    };
    debugger.stepper().setBreakpoints({finding->isChecked(), nonFinite->isChecked(),
                                       parseInteger(step->text().toStdString()),
                                       parseInteger(token->text().toStdString()), text->text().toStdString(),
                                       limitIn(norm), limitIn(output), limitIn(probability)});
}

void askForNote(Debugger& debugger, QWidget* parent) {
    const Moment moment = debugger.document().moment().all();
    const auto old = moment.notes->find(moment.step());
    bool isAccepted = false;
    const QString text = QInputDialog::getText(
        parent, QObject::tr("Note"),
        QObject::tr("A note on step %1, which the trace and its reports keep:").arg(moment.step()), QLineEdit::Normal,
        old == moment.notes->end() ? QString() : QString::fromStdString(old->second), &isAccepted);
    if (isAccepted) debugger.attach(moment.step(), Attached::of(Note{moment.step(), text.trimmed().toStdString()}));
}

}  // namespace genscope::ui
