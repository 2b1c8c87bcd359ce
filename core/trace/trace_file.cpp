#include "core/trace/trace_file.h"

#include <thread>
#include <utility>

#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/trace/codec.h"

namespace genscope {
namespace {

constexpr const char* kSchema =
#include "schema.inc"
    ;

Path cleared(const Path& path) {
    prepareToReplaceTrace(path);
    try {
        std::error_code ignored;
        const auto older = std::filesystem::status(path, ignored);
        std::filesystem::remove(path);
        createFile(path, older, kOwnerOnly);
    } catch (const std::system_error& error) {
        throw InputError(path, "it cannot be written: " + error.code().message());
    }
    return path;
}

/// Makes the trace one self-contained file. This fails while a reader is connected.
bool leaveWalMode(Database& database) {
    try {
        Query query = database.query("PRAGMA journal_mode = DELETE");
        return query.next() && query.bytes(0) == "delete";
    } catch (const InputError&) {
        return false;
    }
}

}  // namespace

TraceFile::TraceFile(const Path& path, Lock lock)
    : lock_(lock == Lock::Take ? std::make_unique<WriterLock>(path) : nullptr),
      database_(cleared(path), Database::Mode::Create) {
    database_.execute("PRAGMA synchronous = OFF");
    begin();
    database_.executeScript(kSchema);
}

TraceFile::~TraceFile() {
    constexpr int kAttempts = 10;
    try {
        rollBack();
        database_.executeScript("PRAGMA busy_timeout = 0; PRAGMA synchronous = FULL; PRAGMA wal_checkpoint(TRUNCATE)");
        for (int attempt = 0; attempt < kAttempts && !leaveWalMode(database_); ++attempt) {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } catch (const std::exception& error) {
        log::warn(std::string(error.what()) + "; keep its -wal file beside it");
    }
}

void TraceFile::begin() {
    if (!isInTransaction_) database_.execute("BEGIN");
    isInTransaction_ = true;
}

void TraceFile::commit() {
    database_.execute("COMMIT");
    isInTransaction_ = false;
    // With a log, a reader never stalls the writer, and a kill never leaves a journal that only a writer could undo.
    // The read at the end creates that log, so that no reader takes the file for a finished one.
    if (!std::exchange(hasLog_, true)) database_.executeScript("PRAGMA journal_mode = WAL; SELECT count(*) FROM steps");
}

void TraceFile::rollBack() try {
    if (std::exchange(isInTransaction_, false)) database_.execute("ROLLBACK");
} catch (const InputError& error) {
    log::debug(error.what());  // after a full disk, SQLite has already rolled back
}

void TraceFile::inTransaction(const std::function<void()>& work) {
    begin();
    try {
        work();
        commit();
    } catch (...) {
        rollBack();
        throw;
    }
}

/// Doing so at each of a small model's steps would double the cost of writing.
void TraceFile::emptyLogIfDue(bool isUrgent) try {
    constexpr std::chrono::milliseconds kInterval{500};
    const auto now = std::chrono::steady_clock::now();
    if (!isUrgent && now - logEmptied_ < kInterval) return;
    logEmptied_ = now;
    database_.execute("PRAGMA wal_checkpoint(PASSIVE)");
} catch (const InputError& error) {
    log::debug(error.what());  // the steps are safe in the log
}

void addLoss(Database& trace, const std::string& why) {
    Ending ending;
    if (Query row = trace.query("SELECT info FROM ending"); row.next()) ending = codec::decode<Ending>(row.bytes(0));
    ending.idle = false;
    ending.lost.push_back(why);
    trace.execute("DELETE FROM ending");
    trace.execute("INSERT INTO ending VALUES (?)", codec::encode(ending).json);
}

void closeLeftTrace(const Path& path, const std::string& loss) {
    const WriterLock lock(path);
    Database trace(path, Database::Mode::Amend);
    if (!loss.empty()) addLoss(trace, loss);
    trace.executeScript("PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)");
    leaveWalMode(trace);
}

Path pathOfPart(const Path& first, int64_t part) {
    return Path(first).replace_extension("." + std::to_string(part) + first.extension().string());
}

}  // namespace genscope
