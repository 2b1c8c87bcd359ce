#include "ui/state/held_trace.h"

#include <QDateTime>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include "core/trace/writer_lock.h"

namespace genscope::ui {
namespace {

/// Closing this kind of descriptor, unlike any other, leaves SQLite's locks on the file alone.
int hold(const Path& file) {
    return ::open(file.c_str(), O_PATH | O_CLOEXEC);
}

void letGo(int descriptor) {
    if (descriptor >= 0) ::close(descriptor);
}

Path pathOfHeld(int descriptor) {
    return "/proc/self/fd/" + std::to_string(descriptor);
}

}  // namespace

HeldTrace::HeldTrace(Path path) : path_(std::move(path)), file_(hold(path_)) {
    isReplaced();
}

HeldTrace::~HeldTrace() {
    letGo(file_);
    letGo(log_);
}

bool HeldTrace::isReplaced() {
    if (isReplaced_) return true;
    // These two come first: they count only if the name still leads to our file afterwards.
    const bool isWritten = lastWriterOf(path_).isRunning;
    int log = hold(sideFile(path_, "-wal"));
    struct stat held{};
    struct stat named{};
    const bool isSameFile = ::stat(path_.c_str(), &named) == 0 && ::fstat(file_, &held) == 0 &&
                            held.st_dev == named.st_dev && held.st_ino == named.st_ino;
    const auto stampOf = [](const struct stat& file) {
        return std::tuple(file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
    };
    isOverwritten_ = isSameFile && wasAtRest_ && stampOf(held) != stampOf(seen_);
    isReplaced_ = !isSameFile || isOverwritten_;
    if (!isReplaced_) {
        seen_ = held;
        wasAtRest_ = !isWritten && log < 0;
        if (log >= 0) std::swap(log, log_);
    }
    letGo(log);
    return isReplaced_;
}

Path HeldTrace::copyInto(const Path& folder) const {
    if (isOverwritten_) throw InputError(path_, "it was overwritten in place");
    const QString time = QDateTime::fromSecsSinceEpoch(seen_.st_mtime).toString(" 'at' HH.mm.ss");
    Path copy = folder / path_.stem().concat(time.toStdString() + ".gstrace");
    std::filesystem::copy_file(pathOfHeld(file_), copy);
    if (log_ >= 0 && !std::filesystem::is_empty(pathOfHeld(log_)))
        std::filesystem::copy_file(pathOfHeld(log_), sideFile(copy, "-wal"));
    return copy;
}

}  // namespace genscope::ui
