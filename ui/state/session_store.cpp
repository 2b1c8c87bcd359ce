#include "ui/state/session_store.h"

#include <QCoreApplication>
#include <QDateTime>
#include <QDir>
#include <QRegularExpression>
#include <QStandardPaths>

#include "ui/state/qt_strings.h"

namespace genscope::ui::sessions {
namespace {

constexpr size_t kMostKept = 20;

QDir folder() {
    return {QStandardPaths::writableLocation(QStandardPaths::AppLocalDataLocation) + "/sessions"};
}

/// A name ends in the id of the process that writes it.
bool isAnothersInUse(const Path& trace) {
    const QString process = QString::fromStdString(trace.stem().string()).section('.', -1);
    return process != QString::number(QCoreApplication::applicationPid()) && QDir("/proc").exists(process);
}

}  // namespace

Path newTracePath(const std::string& modelName) {
    QDir home = folder();
    if (!home.mkpath(".") || !QFileInfo(home.path()).isWritable()) home = QDir::temp();
    const std::vector<Path> older = earlier();
    for (size_t index = kMostKept; index < older.size(); ++index) discard(older[index]);
    const QString model = QString::fromStdString(modelName).replace(QRegularExpression(R"([^\w-]+)"), "-").right(40);
    const QString time = QDateTime::currentDateTime().toString("yyyy-MM-dd HH.mm.ss.zzz");
    const QString name =
        QString("%1 %2.%3.gstrace").arg(time, model, QString::number(QCoreApplication::applicationPid()));
    return pathOf(home.filePath(name));
}

std::vector<Path> earlier() {
    std::vector<Path> traces;
    for (const QFileInfo& file : folder().entryInfoList({"*.gstrace"}, QDir::Files, QDir::Name | QDir::Reversed)) {
        const Path trace = pathOf(file.filePath());
        if (!isAnothersInUse(trace)) traces.push_back(trace);
    }
    return traces;
}

void markInUse(const Path& trace, bool inUse) {
    QFile mark(Path(trace).concat("-open"));
    inUse ? mark.open(QIODevice::WriteOnly) : mark.remove();
}

std::optional<Path> takeCrashed() {
    std::optional<Path> latest;
    for (const Path& trace : earlier()) {
        const bool isOwn = trace.stem().extension() == "." + std::to_string(QCoreApplication::applicationPid());
        if (!isOwn && QFile::remove(Path(trace).concat("-open")) && !latest) latest = trace;
    }
    return latest;
}

void discard(const Path& trace) {
    std::error_code ignored;
    for (const char* suffix : {"", "-wal", "-shm", "-open"})
        std::filesystem::remove(Path(trace).concat(suffix), ignored);
}

}  // namespace genscope::ui::sessions
