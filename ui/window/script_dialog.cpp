#include "ui/window/script_dialog.h"

#include <QCheckBox>
#include <QComboBox>
#include <QCryptographicHash>
#include <QDialogButtonBox>
#include <QFormLayout>
#include <QLineEdit>
#include <QMessageBox>
#include <QPushButton>
#include <QSettings>

#include <wordexp.h>

#include "core/base/shell.h"
#include "core/target/llama_cpp.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

/// As a shell would read them, but no command is run. This machine's files and variables are not a host's.
std::optional<std::vector<std::string>> wordsOf(const QString& line, const Host& host) {
    if (host.isRemote()) return splitCommand(pathOf(line));
    wordexp_t found{};
    if (wordexp(pathOf(line).c_str(), &found, WRDE_NOCMD) != 0) return std::nullopt;
    std::vector<std::string> words(found.we_wordv, found.we_wordv + found.we_wordc);
    wordfree(&found);
    return words;
}

QComboBox* pythonBox(const std::vector<Path>& pythons, const QString& first) {
    auto* box = new QComboBox;
    box->setEditable(true);
    box->lineEdit()->setPlaceholderText(QObject::tr("the first that has torch"));
    for (const Path& python : pythons) box->addItem(QFile::decodeName(python.c_str()));
    if (!first.isEmpty()) box->setCurrentText(first);
    return box;
}

/// Cancel is the default, so that a stray Enter runs nobody's code.
bool askToRun(QMessageBox::Icon icon, const QString& title, const QString& text, const QString& verb, QWidget* parent) {
    QMessageBox question(icon, title, text, QMessageBox::Cancel, parent);
    question.setTextFormat(Qt::PlainText);
    const QPushButton* agree = question.addButton(verb, QMessageBox::AcceptRole);
    question.setDefaultButton(QMessageBox::Cancel);
    question.exec();
    return question.clickedButton() == agree;
}

}  // namespace

std::optional<Script> askToRunScript(const OfferedScript& offered, const std::string& python, QWidget* parent) {
    const auto tr = [](const char* text) { return QObject::tr(text); };
    const Path& whole = offered.file;
    const Host& host = *offered.host;
    QSettings settings;
    const QString usual =
        python.empty() && !host.isRemote() ? settings.value("python").toString() : QFile::decodeName(python.c_str());
    const QString key = "scripts/" + QCryptographicHash::hash(host.nameOf(whole), QCryptographicHash::Sha1).toHex();
    const QVariantMap last = settings.value(key).toMap();

    QDialog dialog(parent);
    dialog.setWindowTitle(tr("Debug a Script"));
    dialog.setMinimumWidth(560);
    auto* interpreter = pythonBox(offered.pythons, python.empty() ? last.value("python", usual).toString() : usual);
    auto* arguments = new QLineEdit(last.value("arguments").toString());
    auto* folder = new QLineEdit(last.value("folder", QFile::decodeName(whole.parent_path().c_str())).toString());
    auto* verifies = new QCheckBox(tr("&Verify the steps against a pass without a cache (slower, and finds more)"));
    auto* compiles = new QCheckBox(tr("Leave torch.&compile on (the views then cannot see inside compiled code)"));
    auto* keeps = new QCheckBox(tr("&Keep the latest steps' tensors and variables, to step into them (slower)"));
    auto* problem = plainLabel();
    auto* buttons = new QDialogButtonBox(QDialogButtonBox::Ok | QDialogButtonBox::Cancel);
    auto* form = new QFormLayout(&dialog);
    const auto add = [&](const QString& label, QWidget* field, const char* name) {
        field->setObjectName(name);
        form->addRow(label, field);
    };
    QLabel* name = plainLabel(shown(host.nameOf(whole)));
    QLabel* notice =
        plainLabel(tr("The script runs unchanged, and can do whatever you can. It stops before its first "
                      "call of a model."));
    for (QLabel* label : {name, notice}) label->setWordWrap(true);
    // A host's plain python3 seldom has torch.
    if (host.isRemote() && last.isEmpty()) interpreter->setCurrentText({});
    add(tr("Script:"), name, "script");
    add(tr("&Python:"), interpreter, "python");
    add(tr("&Arguments:"), arguments, "arguments");
    add(tr("&Folder:"), folder, "folder");
    add({}, verifies, "verifies");
    add({}, compiles, "compiles");
    add({}, keeps, "keeps");
    const bool isNative = !host.isRemote() && isNativeProgram(whole);
    for (QWidget* ofPython : std::initializer_list<QWidget*>{interpreter, verifies, compiles})
        form->setRowVisible(ofPython, !isNative);
    if (isNative) arguments->setPlaceholderText("-m model.gguf -p \"Once upon a time\" -n 20");
    keeps->setChecked(last.value("keeps", true).toBool());
    for (QWidget* line : std::initializer_list<QWidget*>{notice, problem, buttons}) form->addRow(line);
    verifies->setChecked(last.value("verifies", true).toBool());
    compiles->setChecked(last.value("compiles", true).toBool());
    buttons->button(QDialogButtonBox::Ok)->setText(tr("Run the Script"));
    const auto check = [&] {
        const bool isRead = wordsOf(arguments->text(), host).has_value();
        problem->setText(isRead ? QString()
                                : tr("In the arguments, close each quote, and put | & ; < > ( ) { } in quotes."));
        buttons->button(QDialogButtonBox::Ok)->setEnabled(isRead);
    };
    QObject::connect(arguments, &QLineEdit::textChanged, &dialog, check);
    QObject::connect(buttons, &QDialogButtonBox::accepted, &dialog, &QDialog::accept);
    QObject::connect(buttons, &QDialogButtonBox::rejected, &dialog, &QDialog::reject);
    check();
    if (dialog.exec() != QDialog::Accepted) return std::nullopt;

    if (!host.isRemote()) settings.setValue("python", interpreter->currentText());
    settings.setValue(key, QVariantMap{{"python", interpreter->currentText()},
                                       {"arguments", arguments->text()},
                                       {"folder", folder->text()},
                                       {"verifies", verifies->isChecked()},
                                       {"compiles", compiles->isChecked()},
                                       {"keeps", keeps->isChecked()}});
    // The arguments may hold a key. Qt keeps the file's mode from now on.
    settings.sync();
    QFile::setPermissions(settings.fileName(), QFile::ReadOwner | QFile::WriteOwner);
    return Script{whole,
                  pathOf(interpreter->currentText().trimmed()),
                  wordsOf(arguments->text(), host).value_or(std::vector<std::string>()),
                  pathOf(folder->text()),
                  verifies->isChecked(),
                  compiles->isChecked(),
                  keeps->isChecked(),
                  offered.host};
}

bool askToTrust(const QString& model, QWidget* parent) {
    return askToRun(QMessageBox::Warning, QObject::tr("Run a Checkpoint's Code"),
                    QObject::tr("%1 can be loaded only by running the Python code that comes with it. That code can "
                                "do whatever you can, so agree only if you trust its authors.")
                        .arg(model),
                    QObject::tr("Run Its Code"), parent);
}

bool askToCompare(const std::array<ComparedSide, 2>& sides, QWidget* parent) {
    if (std::ranges::count(sides, ComparedSide::Kind::Command, &ComparedSide::kind) == 0) return true;
    return askToRun(QMessageBox::Question, QObject::tr("Compare"),
                    QObject::tr("Run and compare these two?\n\nThe one that works: %1\nThe other: %2\n\nA script "
                                "runs with your rights, and may be run twice.")
                        .arg(shown(sides[0].text), shown(sides[1].text)),
                    QObject::tr("&Run and Compare"), parent);
}

}  // namespace genscope::ui
