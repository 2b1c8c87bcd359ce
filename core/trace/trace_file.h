#pragma once

#include <chrono>
#include <functional>

#include "core/trace/database.h"
#include "core/trace/writer_lock.h"

namespace genscope {

/// A .gstrace that is open for writing. A reader may follow it, and a killed writer leaves all that it had committed.
class TraceFile {
public:
    /// `Held` is for a writer whose run has the lock already.
    enum class Lock : std::uint8_t { Take, Held };

    /// Replaces an older trace at `path`, but no other kind of file, and no trace that is being written. It begins a
    /// transaction, so that a reader finds no trace until the first rows are committed.
    explicit TraceFile(const Path& path, Lock lock = Lock::Take);
    /// Drops what has not been committed, and makes the trace one file.
    ~TraceFile();
    TraceFile(const TraceFile&) = delete;
    TraceFile& operator=(const TraceFile&) = delete;

    Database& database() { return database_; }

    /// Unless a transaction is open already.
    void begin();
    void commit();
    void rollBack();
    void inTransaction(const std::function<void()>& work);

    /// Keeps the file itself nearly whole, for whoever copies it without its log.
    void emptyLogIfDue(bool isUrgent = false);

private:
    std::unique_ptr<WriterLock> lock_;
    Database database_;
    bool isInTransaction_ = false;
    bool hasLog_ = false;
    std::chrono::steady_clock::time_point logEmptied_;
};

/// Makes the trace incomplete, for this reason. An ending that it has keeps all else, but is no longer an idle one.
void addLoss(Database& trace, const std::string& why);

/// Does for a writer that has gone what it would have done itself. A `loss` makes the trace incomplete.
void closeLeftTrace(const Path& path, const std::string& loss);

/// NAME.N.gstrace, for the later traces of a run.
Path pathOfPart(const Path& first, int64_t part);

}  // namespace genscope
