#include "ui/state/session_store.h"

#include <QCoreApplication>
#include <QDateTime>
#include <QDir>
#include <QRegularExpression>
#include <QStandardPaths>

#include "core/trace/writer_lock.h"
#include "ui/state/qt_strings.h"

namespace genscope::ui::sessions {
namespace {

constexpr size_t kMostKept = 20;

std::optional<QString> standIn;

QDir folder() {
    return standIn.value_or(QStandardPaths::writableLocation(QStandardPaths::AppLocalDataLocation) + "/sessions");
}

QString lockNameOf(const Path& trace) {
    return QFile::decodeName(trace.c_str()) + "-open";
}

/// The latest first.
std::vector<Path> all() {
    std::vector<Path> traces;
    for (const QFileInfo& file : folder().entryInfoList({"*.gstrace"}, QDir::Files, QDir::Name | QDir::Reversed))
        traces.emplace_back(pathOf(file.filePath()));
    return traces;
}

}  // namespace

void keepIn(const Path& other) {
    standIn = QFile::decodeName(other.c_str());
}

Path newTracePath(const std::string& modelName) {
    QDir home = folder();
    const bool isUsable = home.mkpath(".") && QFileInfo(home.path()).isWritable();
    if (isUsable) QFile::setPermissions(home.path(), QFile::ReadOwner | QFile::WriteOwner | QFile::ExeOwner);
    if (!isUsable) home = QDir::temp();
    const QString model = QString::fromStdString(modelName).replace(QRegularExpression(R"([^\w-]+)"), "-").right(40);
    const QString time = QDateTime::currentDateTime().toString("yyyy-MM-dd HH.mm.ss.zzz");
    const QString name =
        QString("%1 %2.%3.gstrace").arg(time, model, QString::number(QCoreApplication::applicationPid()));
    return pathOf(home.filePath(name));
}

std::vector<Path> earlier() {
    std::vector<Path> traces = all();
    std::erase_if(traces, [](const Path& trace) { return lastWriterOf(trace).isRunning; });
    return traces;
}

void discardOldest(const Path& onView) {
    const std::vector<Path> traces = earlier();
    for (size_t index = kMostKept; index < traces.size(); ++index) {
        if (std::error_code ignored; !equivalent(traces[index], onView, ignored)) discard(traces[index]);
    }
}

std::unique_ptr<QLockFile> lock(const Path& trace) {
    auto held = std::make_unique<QLockFile>(lockNameOf(trace));
    return held->tryLock(0) ? std::move(held) : nullptr;
}

std::optional<Path> takeCrashed() {
    std::optional<Path> latest;
    for (const Path& trace : all()) {
        if (QFile::exists(lockNameOf(trace)) && lock(trace) && !latest) latest = trace;
    }
    return latest;
}

void discard(const Path& trace) {
    std::error_code ignored;
    for (const char* suffix : {"", "-wal", "-shm", "-lock", "-open"})
        std::filesystem::remove(Path(trace).concat(suffix), ignored);
}

}  // namespace genscope::ui::sessions
