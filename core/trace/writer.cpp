#include "core/trace/writer.h"

#include <chrono>
#include <thread>

#include "core/base/home.h"
#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/trace/codec.h"
#include "core/trace/columns.h"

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

template <typename Work>
void inTransaction(Database& database, const Work& work) {
    database.execute("BEGIN");
    try {
        work();
        database.execute("COMMIT");
    } catch (...) {
        try {
            database.execute("ROLLBACK");
        } catch (const InputError& error) {
            log::debug(error.what());  // after a full disk, SQLite has already rolled back
        }
        throw;
    }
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

TraceWriter::TraceWriter(const Path& path, const SessionInfo& session, const ModelInfo& model)
    : lock_(path), database_(cleared(path), Database::Mode::Create) {
    database_.execute("PRAGMA synchronous = OFF");
    inTransaction(database_, [&] {
        database_.executeScript(kSchema);
        database_.execute("INSERT INTO session VALUES (?)", codec::encode(session).json);
        addModel(0, model);
        addBranch({.label = "main"});
    });
    // With a log, a reader never stalls the writer, and a kill never leaves a journal that only a writer could undo.
    // The read at the end creates that log, so that no reader takes the file for a finished one.
    database_.executeScript("PRAGMA journal_mode = WAL; SELECT count(*) FROM steps");
}

TraceWriter::~TraceWriter() {
    constexpr int kAttempts = 10;
    try {
        if (!lacksStep_ && std::uncaught_exceptions() == 0) database_.execute("INSERT INTO ending VALUES ('{}')");
        database_.executeScript("PRAGMA busy_timeout = 0; PRAGMA synchronous = FULL; PRAGMA wal_checkpoint(TRUNCATE)");
        for (int attempt = 0; attempt < kAttempts && !leaveWalMode(database_); ++attempt) {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } catch (const std::exception& error) {
        log::warn(std::string(error.what()) + "; keep its -wal file beside it");
    }
}

void TraceWriter::addBranch(const Branch& branch) {
    database_.execute("INSERT INTO branches VALUES (?, ?, ?, ?)", branch.id, branch.parent, branch.firstStep,
                      branch.label);
}

void TraceWriter::addModel(int64_t id, ModelInfo model) {
    model.path = withHomeShortened(model.path);
    database_.execute("INSERT INTO models VALUES (?, ?)", id, codec::encode(model).json);
}

void TraceWriter::addTokens(int64_t model, const TokenPieces& tokens) {
    for (const auto& [id, piece] : tokens) {
        if (tokensWritten_.contains({model, id})) continue;
        database_.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?)", model, id, Blob{piece});
    }
}

void TraceWriter::addRequest(int64_t branch, const Request& request) {
    database_.execute("INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?)", branch, request.id, request.step,
                      codec::encode(request).json);
}

void TraceWriter::together(const std::function<void()>& write) {
    inTransaction(database_, write);
}

void TraceWriter::write(const StepRecord& record, std::span<const Segment> segments, const TokenPieces& tokens,
                        std::span<const Request> requests) {
    lacksStep_ = true;
    inTransaction(database_, [&] {
        for (const Request& request : requests) addRequest(record.branch, request);
        for (Segment segment : segments) {
            segment.source = withHomeShortened(segment.source);
            const codec::Encoded encoded = codec::encode(segment);
            database_.execute("INSERT INTO segments VALUES (NULL, ?, ?, ?, ?)", record.branch, record.step,
                              encoded.json, Blob::of(encoded.floats));
        }
        addTokens(record.model, tokens);
        record.isServed ? insertStep(withColumns(record)) : insertStep(record);
    });
    lacksStep_ = false;
    for (const auto& token : tokens) tokensWritten_.emplace(record.model, token.first);
    emptyLogIfDue(record.failed);
}

/// Keeps the file itself nearly whole, for whoever copies it without its log. Doing so at each of a small model's steps
/// would double the cost of writing.
void TraceWriter::emptyLogIfDue(bool isUrgent) try {
    constexpr std::chrono::milliseconds kInterval{500};
    const auto now = std::chrono::steady_clock::now();
    if (!isUrgent && now - logEmptied_ < kInterval) return;
    logEmptied_ = now;
    database_.execute("PRAGMA wal_checkpoint(PASSIVE)");
} catch (const InputError& error) {
    log::debug(error.what());  // the steps are safe in the log
}

void TraceWriter::insertStep(const StepRecord& record) {
    database_.execute("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", record.branch,
                      record.step, record.model, record.cache, record.rows, record.past, record.fed,
                      static_cast<int64_t>(record.failed), record.seconds, codec::encode(record.origins).json,
                      codec::encode(record.ids).json, codec::encode(record.positions).json,
                      codec::encode(record.slots).json, codec::encode(record.chosen).json);
    const codec::Encoded details = codec::encode(record);
    database_.execute("INSERT INTO details VALUES (last_insert_rowid(), ?, ?)", details.json, Blob::of(details.floats));
}

}  // namespace genscope
