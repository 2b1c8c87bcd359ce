#include "ui/window/host_dialogs.h"

#include <QApplication>
#include <QComboBox>
#include <QDir>
#include <QFormLayout>
#include <QKeyEvent>
#include <QLineEdit>
#include <QListWidget>
#include <QRegularExpression>
#include <QSettings>
#include <QStyle>

#include "core/trace/secrets.h"
#include "ui/state/worker.h"
#include "ui/widgets/text.h"
#include "ui/window/dialog_buttons.h"

namespace genscope::ui {
namespace {

QString say(const char* text) {
    return QCoreApplication::translate("HostDialogs", text);
}

QLabel* wrappedLabel(const QString& text) {
    QLabel* label = plainLabel(text);
    label->setWordWrap(true);
    return label;
}

/// Qt leaves room for its labels as they would wrap in a narrower dialog.
void fitHeight(QDialog& dialog) {
    dialog.resize(dialog.minimumWidth(), dialog.heightForWidth(dialog.minimumWidth()));
}

QStringList configuredHosts() {
    static const QRegularExpression kLine(
        R"(^\s*Host[ \t=]+(.+)$)", QRegularExpression::MultilineOption | QRegularExpression::CaseInsensitiveOption);
    static const QRegularExpression kPlainName(R"(^[\w.@-]+$)");
    QFile file(QDir::home().filePath(".ssh/config"));
    const QString text = file.open(QIODevice::ReadOnly) ? QString::fromUtf8(file.readAll()) : QString();
    QStringList names;
    for (const QRegularExpressionMatch& line : kLine.globalMatch(text))
        names << line.captured(1).section('#', 0, 0).simplified().split(' ').filter(kPlainName);
    return names;
}

/// What is remembered of each host, by its name.
QVariantMap rememberedOf(const QString& host) {
    return QSettings().value("hosts").toMap().value(host).toMap();
}

void remember(const QString& host, const char* what, const QString& value) {
    QVariantMap all = QSettings().value("hosts").toMap();
    QVariantMap own = rememberedOf(host);
    own[what] = value;
    all[host] = own;
    QSettings().setValue("hosts", all);
}

class HostBrowser : public QDialog {
public:
    HostBrowser(std::shared_ptr<ssh::RemoteHost> host, QWidget* parent) : QDialog(parent), host_(std::move(host)) {
        setObjectName("hostBrowser");
        setWindowTitle(say("Open on %1").arg(shown(host_->name())));
        resize(640, 520);
        auto* form = new QFormLayout(this);
        const auto add = [&](const char* label, QWidget* field, const char* name) {
            field->setObjectName(name);
            label == nullptr ? form->addRow(field) : form->addRow(say(label), field);
        };
        add("&Folder:", folder_, "folder");
        add(nullptr, entries_, "entries");
        add("Cached &models:", models_, "models");
        add("&Open:", name_, "name");
        add("&Compare with:", other_, "other");
        add(nullptr, problem_, "problem");
        addButtons(*this, *form, say("Open"));
        name_->setPlaceholderText(say("a script, a model's folder or name, or a trace to follow"));
        other_->setPlaceholderText(say("optional: a script, a model or a trace that works"));
        models_->setPlaceholderText(say("of the host's Hugging Face cache"));
        // A click fills in the field that the user was last in.
        connect(qApp, &QApplication::focusChanged, this, [this](QWidget*, QWidget* now) {
            if (now == name_ || now == other_) filled_ = static_cast<QLineEdit*>(now);
        });
        connect(entries_, &QListWidget::itemClicked, this,
                [this](QListWidgetItem* entry) { filled_->setText(pathAt(*entry)); });
        connect(entries_, &QListWidget::itemActivated, this, [this](QListWidgetItem* entry) {
            filled_->setText(pathAt(*entry));
            entry->data(kIsFolder).toBool() ? list(pathAt(*entry)) : accept();
        });
        connect(models_, &QComboBox::textActivated, this, [this](const QString& model) { filled_->setText(model); });
        connect(&lister_, &Worker::failed, problem_, &QLabel::setText);
        list(rememberedOf(shown(host_->name())).value("folder", "~").toString());
    }

    std::vector<std::string> names() const {
        std::vector<std::string> given;
        for (const QLineEdit* field : {other_, name_}) {
            if (!field->text().isEmpty()) given.push_back(pathOf(field->text()));
        }
        return given;
    }

protected:
    /// Enter in the folder's field goes there, and in the list it opens the entry.
    void keyPressEvent(QKeyEvent* event) override {
        const bool isEnter = event->key() == Qt::Key_Return || event->key() == Qt::Key_Enter;
        if (isEnter && folder_->hasFocus()) return list(folder_->text());
        if (!isEnter || !entries_->hasFocus()) QDialog::keyPressEvent(event);
    }

private:
    static constexpr int kPath = Qt::UserRole;
    static constexpr int kIsFolder = Qt::UserRole + 1;

    static QString pathAt(const QListWidgetItem& entry) { return entry.data(kPath).toString(); }

    void list(const QString& folder) {
        if (lister_.isBusy()) return;
        lister_.start({}, [this, folder](const Progress& progress) -> Worker::Completion {
            return [this, listing = host_->list(pathOf(folder), progress)] { present(listing); };
        });
    }

    void present(const ssh::RemoteHost::Listing& listing) {
        folder_->setText(QFile::decodeName(listing.folder.c_str()));
        remember(shown(host_->name()), "folder", folder_->text());
        problem_->clear();
        entries_->clear();
        const auto add = [this](const std::string& name, const Path& path, bool isFolder) {
            auto* entry = new QListWidgetItem(
                style()->standardIcon(isFolder ? QStyle::SP_DirIcon : QStyle::SP_FileIcon), shown(name), entries_);
            entry->setData(kPath, QFile::decodeName(path.c_str()));
            entry->setData(kIsFolder, isFolder);
        };
        if (listing.folder.has_relative_path()) add("..", listing.folder.parent_path(), true);
        for (const auto& entry : listing.entries) add(entry.name, listing.folder / entry.name, entry.isFolder);
        models_->clear();
        for (const std::string& model : listing.models) models_->addItem(shown(model));
        models_->setEnabled(models_->count() > 0);
    }

    std::shared_ptr<ssh::RemoteHost> host_;
    QLineEdit* folder_ = new QLineEdit;
    QListWidget* entries_ = new QListWidget;
    QComboBox* models_ = new QComboBox;
    QLineEdit* name_ = new QLineEdit;
    QLineEdit* other_ = new QLineEdit;
    QLineEdit* filled_ = name_;
    QLabel* problem_ = wrappedLabel({});
    Worker lister_;
};

}  // namespace

std::optional<ssh::Address> askForAddress(QWidget* parent) {
    QDialog dialog(parent);
    dialog.setWindowTitle(say("Open on a Host"));
    dialog.setMinimumWidth(560);
    auto* host = new QComboBox;
    auto* python = new QLineEdit;
    host->setObjectName("host");
    python->setObjectName("python");
    host->setEditable(true);
    QStringList known = QSettings().value("hosts").toMap().keys() + configuredHosts();
    known.removeDuplicates();
    host->addItems(known);
    host->lineEdit()->setPlaceholderText(say("as you give it to ssh, such as me@gpu1"));
    python->setPlaceholderText(say("the first there that has torch"));
    const auto recall = [=](const QString& name) {
        if (!python->isModified()) python->setText(rememberedOf(name).value("python").toString());
    };
    QObject::connect(host, &QComboBox::currentTextChanged, &dialog, recall);
    host->setCurrentText(QSettings().value("host", host->currentText()).toString());
    recall(host->currentText());
    auto* form = new QFormLayout(&dialog);
    form->addRow(say("&Host:"), host);
    form->addRow(say("&Python:"), python);
    form->addRow(wrappedLabel(
        say("genscope logs in with your own ssh, and the host needs only a Python with torch. A launcher can go "
            "before the Python, as in: srun --gres=gpu:1 ~/venv/bin/python")));
    addButtons(dialog, *form, say("Connect"));
    fitHeight(dialog);
    if (dialog.exec() != QDialog::Accepted || host->currentText().trimmed().isEmpty()) return std::nullopt;
    const QString name = host->currentText().trimmed();
    QSettings settings;
    settings.setValue("host", name);
    // A launcher's variables may hold a key, and such a line is not kept.
    const std::string command = pathOf(python->text().trimmed());
    remember(name, "python", Secrets().masked(command) == command ? python->text().trimmed() : QString());
    return ssh::Address{pathOf(name), command};
}

std::optional<std::string> askForSsh(const PendingPrompt& pending, QWidget* parent) {
    QDialog dialog(parent);
    dialog.setObjectName("sshPrompt");
    dialog.setWindowTitle(say("ssh to %1").arg(pending.host));
    dialog.setMinimumWidth(620);
    auto* form = new QFormLayout(&dialog);
    QLabel* question = wrappedLabel(shownLines(pending.prompt.text).trimmed());
    question->setObjectName("question");
    question->setTextInteractionFlags(Qt::TextSelectableByMouse);
    auto* answer = new QLineEdit;
    answer->setObjectName("answer");
    // As in a terminal, a new host's key is accepted only by typing "yes".
    answer->setEchoMode(pending.prompt.kind == ssh::Prompt::Kind::Secret ? QLineEdit::Password : QLineEdit::Normal);
    form->addRow(question);
    form->addRow(answer);
    addButtons(dialog, *form, say("Continue"));
    fitHeight(dialog);
    answer->setFocus();
    if (dialog.exec() != QDialog::Accepted) return std::nullopt;
    const bool isBlankToQuestion = pending.prompt.kind == ssh::Prompt::Kind::Question && answer->text().isEmpty();
    return isBlankToQuestion ? "no" : answer->text().toStdString();
}

std::vector<std::string> askForNamesOn(const std::shared_ptr<ssh::RemoteHost>& host, QWidget* parent) {
    HostBrowser browser(host, parent);
    return browser.exec() == QDialog::Accepted ? browser.names() : std::vector<std::string>();
}

}  // namespace genscope::ui
