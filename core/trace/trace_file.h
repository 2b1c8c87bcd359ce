#pragma once

#include <chrono>
#include <functional>

#include "core/trace/database.h"
#include "core/trace/writer_lock.h"

namespace genscope {

/// A .gstrace that is open for writing. A reader may follow it, and a killed writer leaves all that it had committed.
class TraceFile {
public:
    /// Replaces an older trace at `path`, but no other kind of file, and no trace that is being written. It begins a
    /// transaction, so that a reader finds no trace until the first rows are committed.
    explicit TraceFile(const Path& path);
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
    WriterLock lock_;
    Database database_;
    bool isInTransaction_ = false;
    bool hasLog_ = false;
    std::chrono::steady_clock::time_point logEmptied_;
};

/// Makes the trace incomplete, for this reason. An ending that it has keeps all else, but is no longer an idle one.
void addLoss(Database& trace, const std::string& why);

}  // namespace genscope
