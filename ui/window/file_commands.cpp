#include "ui/window/file_commands.h"

#include <QApplication>
#include <QClipboard>
#include <QFileDialog>
#include <QInputDialog>
#include <QSettings>
#include <QTimer>

#include "core/check/checker.h"
#include "core/io/model_folder.h"
#include "core/report/report.h"
#include "ui/state/session_store.h"
#include "ui/widgets/text.h"
#include "ui/window/host_dialogs.h"
#include "ui/window/report_dialog.h"
#include "ui/window/script_dialog.h"

namespace genscope::ui {
namespace {

constexpr int kMostRecent = 10;

QString lastFolder() {
    return QSettings().value("folder").toString();
}

void sayIfEmpty(QMenu* menu) {
    if (menu->isEmpty()) menu->addAction(QObject::tr("None yet"))->setEnabled(false);
}

}  // namespace

FileCommands::FileCommands(Debugger& debugger, QWidget* window, std::function<Pictures()> takePictures)
    : QObject(window), debugger_(debugger), window_(window), takePictures_(std::move(takePictures)) {
    connect(&debugger, &Debugger::keyNeeded, this, &FileCommands::askForKey, Qt::QueuedConnection);
    connect(
        &debugger, &Debugger::scriptOffered, this,
        [this](const OfferedScript& offered) {
            const auto script = askToRunScript(offered, debugger_.pythonOn(*offered.host), window_);
            if (script) debugger_.debugScript(*script);
        },
        Qt::QueuedConnection);
    connect(
        &debugger, &Debugger::trustNeeded, this,
        [this](const QString& folder, const HostPointer& host) {
            if (askToTrust(shown(host->nameOf(pathOf(folder))), window_)) debugger_.openTrusting(pathOf(folder), host);
        },
        Qt::QueuedConnection);
    connect(&debugger.hosts(), &Hosts::prompted, this, [this](const PendingPrompt& pending) {
        const bool isNotice = pending.prompt.kind == ssh::Prompt::Kind::Notice;
        if (isNotice) Q_EMIT announced(shown(pending.prompt.text));
        pending.answer->set_value(isNotice ? "" : askForSsh(pending, window_));
    });
    connect(&debugger, &Debugger::replaced, this, [this] { description_.clear(); });
    saver_.setMaxThreadCount(1);
    connect(&debugger, &Debugger::opened, this, [this](const QString& path) {
        if (debugger_.host()->isRemote()) return;  // its dialog remembers that
        saver_.start([path] {
            QStringList recent = QSettings().value("recent").toStringList();
            recent.removeAll(path);
            recent.prepend(path);
            QSettings().setValue("recent", recent.mid(0, kMostRecent));
        });
    });
}

QString FileCommands::ask(const QString& title, const QString& filter) {
    QString name = QFileDialog::getOpenFileName(window_, title, lastFolder(), filter + tr("All files (*)"));
    if (!name.isEmpty()) QSettings().setValue("folder", QFileInfo(name).path());
    return name;
}

void FileCommands::askForModel() {
    const QString folder = QFileDialog::getExistingDirectory(window_, tr("Open a Model's Folder"), lastFolder());
    if (!folder.isEmpty()) debugger_.openModel(pathOf(folder));
}

void FileCommands::askForAnyFile() {
    const QString name = ask(tr("Open a Script, a Trace, Embeddings, or Any File of a Model"), {});
    if (!name.isEmpty()) debugger_.open({pathOf(name)});
}

void FileCommands::askForTrace() {
    const QString name = ask(tr("Open a Trace"), tr("Traces and reports (*.gstrace *.zip);;"));
    if (!name.isEmpty()) debugger_.openTrace(pathOf(name));
}

void FileCommands::askForScript() {
    const QString name = ask(tr("Debug a Script"), tr("Python scripts and llama.cpp programs (*.py llama-*);;"));
    if (!name.isEmpty()) debugger_.offerScript(pathOf(name));
}

void FileCommands::askForHost() {
    if (const auto address = askForAddress(window_)) browse(debugger_.hosts().at(*address));
}

void FileCommands::browse(const std::shared_ptr<ssh::RemoteHost>& host) {
    const auto pick = [this, host] {
        if (const auto names = askForNamesOn(host, window_); !names.empty()) debugger_.openOn(host, names);
    };
    debugger_.stepper().pause();
    debugger_.enqueue([=, this] {
        debugger_.worker().start(tr("Connecting to %1").arg(shown(host->name())),
                                 [=, this](const Progress& progress) -> Worker::Completion {
                                     host->connect(progress);
                                     return [=, this] { QTimer::singleShot(0, this, pick); };
                                 });
    });
}

void FileCommands::askForEmbeddings() {
    const QString name = ask(tr("Add Embeddings"),
                             tr("Embeddings (*.npy *.npz *.safetensors *.pt *.pth *.bin *.csv *.tsv *.txt *.json);;"));
    if (!name.isEmpty()) debugger_.addEmbeddings(pathOf(name));
}

void FileCommands::askForKey(const QString& file, const QStringList& keys) {
    bool accepted = false;
    const QString key = QInputDialog::getItem(
        window_, tr("Add Embeddings"), toolTipOf(tr("Several tensors in %1 fit the model. Which one?").arg(file)), keys,
        0, false, &accepted);
    if (accepted) debugger_.addEmbeddings(pathOf(file) + ":" + key.toStdString());
}

bool FileCommands::askToExport(const std::function<void()>& done) {
    const QStringList kinds{tr("Trace (*.gstrace)"),
                            tr("Bug report with trace and pictures (*.zip)"),
                            tr("Bug report (*.md)"),
                            tr("Page with the views (*.html)"),
                            tr("Redacted bug report with trace (*.zip)"),
                            tr("Redacted bug report (*.md)")};
    QFileDialog dialog(window_, tr("Export"), lastFolder());
    dialog.setAcceptMode(QFileDialog::AcceptSave);
    dialog.setNameFilters(kinds);
    dialog.setDefaultSuffix("gstrace");
    connect(&dialog, &QFileDialog::filterSelected, this,
            [&](const QString& kind) { dialog.setDefaultSuffix(kind.section('.', -1).chopped(1)); });
    if (dialog.exec() != QDialog::Accepted) return false;
    const QString name = dialog.selectedFiles().front();
    QSettings().setValue("folder", QFileInfo(name).path());
    exportTo(pathOf(name), kinds.indexOf(dialog.selectedNameFilter()) >= 4, done);
    return true;
}

void FileCommands::announceExport(const Path& target, bool hasEveryStep, const std::function<void()>& done) {
    if (hasEveryStep) debugger_.markSaved();
    Q_EMIT announced(tr("Exported to %1.").arg(shown(target.string())));
    if (done) done();
}

void FileCommands::offerReport(ReportOptions options, const QString& verb,
                               const std::function<void(std::shared_ptr<const Report>, QString)>& use) {
    debugger_.stepper().pause();
    debugger_.enqueue([=, this]() mutable {
        options.comparison = debugger_.comparison();
        options.step = debugger_.place().step;
        if (!options.full) options.request = debugger_.document().moment().request;
        const auto job = [=, this, path = debugger_.document().trace()->path(), branch = debugger_.place().branch,
                          isLive = debugger_.isLive()](const Progress& progress) -> Worker::Completion {
            const auto trace = std::make_shared<TraceReader>(path, branch);
            if (isLive) trace->takeAsComplete();
            RunJudge run({trace});
            const auto made = std::make_shared<Report>(run, options, progress);
            ReportPreview preview{{}, QString::fromStdString(made->markdown()), verb, !options.full && !options.redact};
            for (const std::string& line : made->holds()) preview.holds << shown(line);
            const auto ask = [=, this] {
                const ReportAnswer answer = askToPassOn(preview, description_, window_);
                if (answer == ReportAnswer::MakeFull) offerReport({.full = true}, verb, use);
                if (answer != ReportAnswer::Accept) return;
                made->describe(description_.toStdString());
                use(made, description_.isEmpty() ? preview.markdown : QString::fromStdString(made->markdown()));
            };
            // Not from within the command, which would hold up all others for as long as the question is open.
            return [=, this] { QTimer::singleShot(0, this, ask); };
        };
        debugger_.worker().start(tr("Making the report"), job);
    });
}

void FileCommands::exportTo(const Path& target, bool redact, const std::function<void()>& done) {
    debugger_.stepper().pause();
    debugger_.enqueue([=, this] {
        const Path source = debugger_.document().trace()->path();
        std::error_code ignored;
        if (std::filesystem::equivalent(source, target, ignored))
            throw InputError(target, "it is the trace that is open; choose another name");
        const std::optional<OutputKind> kind = kindOfReport(target);
        if (redact && !kind) throw InputError(target, kNoReportName);
        if (kind && isTraceFile(target))
            throw InputError(target, "it is a trace, so it is left alone; choose another name");
        if (!kind) {
            const auto job = [=, this, isLive = debugger_.isLive()](const Progress&) -> Worker::Completion {
                TraceReader trace(source);
                if (isLive) trace.takeAsComplete();
                trace.exportTo(target);
                return [=, this] { announceExport(target, true, done); };
            };
            return debugger_.worker().start(tr("Exporting"), job);
        }
        const bool zips = kind == OutputKind::Zip;
        offerReport({.redact = redact}, tr("Export"), [=, this](const auto& made, const QString&) {
            const auto job = [=, this,
                              pictures = zips ? takePictures_() : Pictures()](const Progress&) -> Worker::Completion {
                made->write(target, pictures);
                return [=, this] { announceExport(target, zips && made->isWhole(), done); };
            };
            debugger_.enqueue([this, job] { debugger_.worker().start(tr("Exporting"), job); });
        });
    });
}

void FileCommands::copyReport() {
    offerReport({}, tr("Copy"), [this](const auto&, const QString& markdown) {
        QApplication::clipboard()->setText(markdown);
        Q_EMIT announced(tr("The report is on the clipboard, as Markdown."));
    });
}

void FileCommands::fillRecent(QMenu* menu) {
    saver_.waitForDone();
    menu->clear();
    for (const QString& path : QSettings().value("recent").toStringList()) {
        menu->addAction(menuTextOf(shown(path.toStdString())), this, [=, this] { debugger_.open({pathOf(path)}); });
    }
    sayIfEmpty(menu);
}

void FileCommands::fillEarlierSessions(QMenu* menu) {
    menu->clear();
    const TraceReader* current = debugger_.document().trace();
    for (const Path& trace : sessions::earlier()) {
        if (current != nullptr && trace == current->path()) continue;
        menu->addAction(menuTextOf(shown(trace.stem().stem().string())), this,
                        [=, this] { debugger_.openTrace(trace); });
    }
    sayIfEmpty(menu);
}

void FileCommands::fillCachedModels(QMenu* menu) {
    menu->clear();
    menu->addAction(tr("Built-in Demo"), this, [this] { debugger_.openModel(""); });
    menu->addSection(tr("Hugging Face cache"));
    for (const std::string& name : cachedModelNames())
        menu->addAction(menuTextOf(shown(name)), this, [=, this] { debugger_.openModel(name); });
}

}  // namespace genscope::ui
