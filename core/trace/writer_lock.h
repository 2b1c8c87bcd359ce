#pragma once

#include <string>

#include "core/base/error.h"

namespace genscope {

/// The right to write a trace. It is a lock on the file TRACE-lock, which names this machine and goes when this does.
/// The recorder takes the same lock, in records/locks.py.
class WriterLock {
public:
    /// Throws `InputError` if another writer has it, in this process or any other.
    explicit WriterLock(const Path& trace);
    ~WriterLock();
    WriterLock(const WriterLock&) = delete;
    WriterLock& operator=(const WriterLock&) = delete;

private:
    Path path_;
    int descriptor_ = -1;
};

/// The writer that has a trace's lock, or was killed with it.
struct LastWriter {
    bool isRunning = false;
    bool isElsewhere = false;  // under another kernel, so it shares no memory with this process
    std::string host;
};

/// Takes no lock, so it never stands in a writer's way.
LastWriter lastWriterOf(const Path& trace);

/// Such as the "-wal", which lies beside the file that a link leads to.
Path sideFile(const Path& trace, const char* suffix);

}  // namespace genscope
