#include "ui/state/source.h"

#include <QDesktopServices>
#include <QFileInfo>
#include <QProcess>
#include <QStandardPaths>
#include <QUrl>

#include "core/base/home.h"
#include "core/io/model_folder.h"
#include "core/trace/describe.h"
#include "core/trace/secrets.h"

namespace genscope::ui {
namespace {

bool holds(const QString& text, const ShownLine& line) {
    const QString own = text.section('\n', line.number - 1, line.number - 1).trimmed();
    return !text.isEmpty() &&
           (line.text.isEmpty() || own == line.text || Secrets().masked(own.toStdString()) == line.text.toStdString());
}

}  // namespace

ShownLine shownLineOf(const std::string& source) {
    const SourceLine line = sourceLineOf(withHomeExpanded(source));
    return {QString::fromStdString(line.file), static_cast<int>(line.number), QString::fromStdString(line.text)};
}

ShownLine shownLineOf(const SourcePlace& place) {
    // The engine names its files from the top of the source tree, and they are installed with it.
    const bool isEngines = place.file.starts_with("core/engine/") && place.file.find("..") == std::string::npos;
    const Path file =
        isEngines ? demoModelFolder().parent_path() / "source" / place.file : Path(withHomeExpanded(place.file));
    return {QString::fromStdString(file), static_cast<int>(place.line), QString::fromStdString(place.statement),
            isEngines};
}

QString textAround(const ShownLine& line, const SessionInfo& session, const std::function<QString()>& read) {
    QString script = QString::fromStdString(session.script);
    const bool isScript = QString::fromStdString(session.command).contains(QFileInfo(line.file).fileName());
    if (isScript && holds(script, line)) return script;
    const QString text = read();
    return holds(text, line) ? text : QString();
}

QString readFromThisMachine(const ShownLine& line) {
    constexpr qint64 kMostBytes = qint64{1} << 20;
    QFile file(line.file);
    if (!(canEdit(line) || line.isEngines) || file.size() > kMostBytes ||
        !file.open(QIODevice::ReadOnly | QIODevice::Text))
        return {};
    return QString::fromUtf8(file.readAll());
}

bool canEdit(const ShownLine& line) {
    const QFileInfo file(line.file);
    return file.isAbsolute() && file.isFile() && file.suffix() == "py";
}

bool openInEditor(const ShownLine& line) {
    const QString given = qEnvironmentVariable("GENSCOPE_EDITOR");
    const QStringList known{"code -g {file}:{line}",        "cursor -g {file}:{line}", "zed {file}:{line}",
                            "pycharm --line {line} {file}", "subl {file}:{line}",      "kate -l {line} {file}",
                            "gedit +{line} {file}",         "gvim +{line} {file}",     "emacs +{line} {file}"};
    for (const QString& command : given.isEmpty() ? known : QStringList{given}) {
        QStringList words = QProcess::splitCommand(command.contains("{file}") ? command : command + " {file}");
        const QString program = QStandardPaths::findExecutable(words.takeFirst());
        words.replaceInStrings("{line}", QString::number(line.number)).replaceInStrings("{file}", line.file);
        if (!program.isEmpty()) return QProcess::startDetached(program, words);
    }
    // A desktop would run a file that is marked as a program.
    return given.isEmpty() && !QFileInfo(line.file).isExecutable() &&
           QDesktopServices::openUrl(QUrl::fromLocalFile(line.file));
}

}  // namespace genscope::ui
