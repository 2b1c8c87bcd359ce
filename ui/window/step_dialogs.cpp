#include "ui/window/step_dialogs.h"

#include <QCheckBox>
#include <QComboBox>
#include <QDialog>
#include <QDialogButtonBox>
#include <QFormLayout>
#include <QLineEdit>
#include <QPushButton>
#include <QRegularExpressionValidator>

#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

void addButtons(QDialog& dialog, QLayout& layout, const QString& accept) {
    auto* buttons = new QDialogButtonBox(QDialogButtonBox::Ok | QDialogButtonBox::Cancel);
    buttons->button(QDialogButtonBox::Ok)->setText(accept);
    QObject::connect(buttons, &QDialogButtonBox::accepted, &dialog, &QDialog::accept);
    QObject::connect(buttons, &QDialogButtonBox::rejected, &dialog, &QDialog::reject);
    layout.addWidget(buttons);
}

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

}  // namespace

void askWhatIf(Debugger& debugger, QWidget* parent) {
    const Moment moment = debugger.document().moment();
    QDialog dialog(parent);
    dialog.setWindowTitle(QObject::tr("What If"));
    auto* layout = new QVBoxLayout(&dialog);
    auto* kinds = new QComboBox;
    auto* form = new QFormLayout;
    auto* caveat = plainLabel(QObject::tr("This model uses no positions, so that will change nothing."));
    kinds->setObjectName("editKind");
    for (const Edit::Kind& kind : Edit::kinds()) kinds->addItem(kind.help);
    layout->addWidget(plainLabel(QObject::tr("Run step %1 on a new branch, with this change:").arg(moment.step() + 1)));
    layout->addWidget(kinds);
    layout->addLayout(form);
    layout->addWidget(caveat);
    layout->addStretch();
    addButtons(dialog, *layout, QObject::tr("Step"));
    const auto fillForm = [&] {
        const Edit::Kind& kind = Edit::kinds()[kinds->currentIndex()];
        while (form->rowCount() > 0) form->removeRow(0);
        for (const Edit::Parameter& parameter : kind.parameters) {
            auto* field = new QLineEdit(suggestionFor(kind, parameter, moment));
            field->setObjectName(parameter.name);
            field->setMinimumWidth(200);
            form->addRow(parameter.help + QString(":"), field);
        }
        caveat->setVisible(moment.model().positions == "none" && std::string_view(kind.name).ends_with("position"));
    };
    QObject::connect(kinds, &QComboBox::currentIndexChanged, &dialog, fillForm);
    fillForm();
    if (dialog.exec() != QDialog::Accepted) return;

    std::string edit = Edit::kinds()[kinds->currentIndex()].name;
    for (const QLineEdit* field : dialog.findChildren<QLineEdit*>())
        edit += (" " + field->objectName() + "=" + field->text().trimmed()).toStdString();
    debugger.stepper().stepEdited(edit);
}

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
    const QLineEdit* norm = addField("norm", QObject::tr("A &head's SSM state has a norm above:"),
                                     textOf(old.stateNorm), R"(\d*\.?\d*(e[-+]?\d{1,2})?)");
    addButtons(dialog, *layout, QObject::tr("OK"));
    if (dialog.exec() != QDialog::Accepted) return;
    bool hasLimit = false;
    const double limit = norm->text().toDouble(&hasLimit);
    debugger.stepper().setBreakpoints({finding->isChecked(), nonFinite->isChecked(),
                                       parseInteger(step->text().toStdString()),
                                       parseInteger(token->text().toStdString()), text->text().toStdString(),
                                       hasLimit ? std::optional(limit) : std::nullopt});
}

}  // namespace genscope::ui
