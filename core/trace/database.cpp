#include "core/trace/database.h"

#include <array>
#include <cctype>
#include <fstream>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <sqlite3.h>

#include "core/base/mapped_file.h"
#include "core/trace/writer_lock.h"

namespace genscope {
namespace {

constexpr int kBusyMilliseconds = 2000;
constexpr int kHeaderBytes = 100;
constexpr size_t kJournalModeOffset = 18;
constexpr size_t kApplicationIdOffset = 68;

/// A commit that fails leaves its cause with the log's file, and not with the connection.
int lastSystemError(sqlite3* connection) {
    int error = sqlite3_system_errno(connection);
    sqlite3_file* log = nullptr;
    if (error == 0) sqlite3_file_control(connection, "main", SQLITE_FCNTL_JOURNAL_POINTER, static_cast<void*>(&log));
    if (log != nullptr && log->pMethods != nullptr) log->pMethods->xFileControl(log, SQLITE_FCNTL_LAST_ERRNO, &error);
    return error;
}

[[noreturn]] void fail(sqlite3* connection, const Path& path) {
    const int code = sqlite3_errcode(connection);
    std::string cause = sqlite3_errmsg(connection);
    const int systemError = code == SQLITE_CANTOPEN || code == SQLITE_IOERR ? lastSystemError(connection) : 0;
    if (systemError != 0) cause += " (" + std::generic_category().message(systemError) + ")";
    const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR;
    throw InputError(path, damaged ? "the trace is damaged or cut short: " + cause : cause);
}

/// As a URI, so that no file name can be taken for one of SQLite's special names or options.
std::string uriOf(const Path& path) {
    std::string uri = "file://";
    for (const unsigned char byte : std::filesystem::absolute(path).string()) {
        uri += std::isalnum(byte) != 0 || byte == '/' ? std::string(1, static_cast<char>(byte))
                                                      : fmt::format("%{:02X}", byte);
    }
    return uri;
}

/// Read by SQLite, which puts off closing a file that another of its connections has locked. Closing a descriptor of
/// our own would drop those locks, and the next `sqlite3` to close the trace would then delete its live log.
std::string sqliteHeader(const Path& path) {
    if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return "";
    sqlite3* opened = nullptr;
    const int status = sqlite3_open_v2(uriOf(path).c_str(), &opened, SQLITE_OPEN_READONLY | SQLITE_OPEN_URI, nullptr);
    const std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection(opened, sqlite3_close_v2);
    sqlite3_file* file = nullptr;
    if (status == SQLITE_OK) sqlite3_file_control(opened, "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void*>(&file));
    std::string header(kHeaderBytes, '\0');
    const bool isRead = file != nullptr && file->pMethods != nullptr &&
                        file->pMethods->xRead(file, header.data(), kHeaderBytes, 0) == SQLITE_OK;
    return isRead && header.starts_with(kSqliteSignature) ? header : "";
}

bool isInWalMode(const Path& path) {
    const std::string header = sqliteHeader(path);
    return !header.empty() && header[kJournalModeOffset] == 2;
}

/// SQLite's files beside a database, each with the bytes that it starts with.
constexpr std::array<std::pair<const char*, std::string_view>, 3> kSideFiles{
    {{"-wal", "\x37\x7f\x06"}, {"-shm", "\x18\xe2\x2d"}, {"-journal", "\xd9\xd5\x05"}}};

/// One that has not been filled in yet is empty, or starts with zeros.
bool startsAsSideFile(const Path& file, std::string_view signature) {
    if (std::error_code ignored; !std::filesystem::is_regular_file(file, ignored)) return false;
    std::string start(signature.size(), '\0');
    std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
    return start == signature || start.find_first_not_of('\0') == std::string::npos;
}

enum class Reading : std::uint8_t {
    Shared,     // beside a writer, through its log and the index of that in shared memory
    Immutable,  // the file alone: no side file is made, and none is taken for its own when a later run has its name
    Private,    // with a killed writer's log, and an index of our own, so that nothing has to be written
};

Reading wayToRead(const Path& path) {
    const LastWriter writer = lastWriterOf(path);
    if (writer.isRunning && writer.isElsewhere) {
        throw InputError(path, fmt::format("it is being written on {0}, and a live trace cannot be shared between "
                                           "machines, as over NFS; open it on {0}, or once the run has ended",
                                           writer.host));
    }
    if (isPresent(sideFile(path, "-wal"))) {
        const bool lacksIndex = writer.isElsewhere || !isPresent(sideFile(path, "-shm"));
        return lacksIndex && !writer.isRunning ? Reading::Private : Reading::Shared;
    }
    const bool isAtRest = !writer.isRunning && !isPresent(sideFile(path, "-journal"));
    return isAtRest || isInWalMode(path) ? Reading::Immutable : Reading::Shared;
}

}  // namespace

Query::Query(sqlite3* connection, const Path& path, Statements& idle, std::string_view sql)
    : connection_(connection), path_(&path), idle_(&idle) {
    auto found = idle.find(sql);
    if (found == idle.end()) {
        sqlite3_stmt* prepared = nullptr;
        check(sqlite3_prepare_v2(connection, sql.data(), static_cast<int>(sql.size()), &prepared, nullptr));
        found = idle.emplace(sql, Statement(prepared, sqlite3_finalize));
    }
    borrowed_ = idle.extract(found);
}

Query::~Query() {
    if (!borrowed_) return;
    sqlite3_reset(statement());
    sqlite3_clear_bindings(statement());
    idle_->insert(std::move(borrowed_));
}

void Query::check(int status) const {
    if (status != SQLITE_OK && status != SQLITE_ROW && status != SQLITE_DONE) fail(connection_, *path_);
}

void Query::bind(int index, int64_t value) {
    check(sqlite3_bind_int64(statement(), index, value));
}

void Query::bind(int index, std::optional<int64_t> value) {
    if (value) bind(index, *value);
}

void Query::bind(int index, double value) {
    check(sqlite3_bind_double(statement(), index, value));
}

void Query::bind(int index, const std::string& text) {
    check(sqlite3_bind_text64(statement(), index, text.data(), text.size(), SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Query::bind(int index, Blob blob) {
    // A null pointer would bind NULL, not an empty blob.
    const char* bytes = blob.bytes.empty() ? "" : blob.bytes.data();
    check(sqlite3_bind_blob64(statement(), index, bytes, blob.bytes.size(), SQLITE_TRANSIENT));
}

bool Query::next() {
    const int status = sqlite3_step(statement());
    check(status);
    return status == SQLITE_ROW;
}

int64_t Query::integer(int column) const {
    return sqlite3_column_int64(statement(), column);
}

std::optional<int64_t> Query::optionalInteger(int column) const {
    if (sqlite3_column_type(statement(), column) == SQLITE_NULL) return std::nullopt;
    return integer(column);
}

double Query::real(int column) const {
    return sqlite3_column_double(statement(), column);
}

std::string_view Query::bytes(int column) const {
    const auto* data = static_cast<const char*>(sqlite3_column_blob(statement(), column));
    return {data, static_cast<size_t>(sqlite3_column_bytes(statement(), column))};
}

Database::Database(Path path, Mode mode) : path_(std::move(path)), connection_(nullptr, sqlite3_close_v2) {
    const bool reading = mode == Mode::ReadUntrusted;
    const Reading way = reading ? wayToRead(path_) : Reading::Shared;
    const std::string uri = uriOf(path_) + (way == Reading::Immutable ? "?immutable=1"
                                            : way == Reading::Private ? "?vfs=unix-none"
                                                                      : "");
    const int flags = reading ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
    sqlite3* connection = nullptr;
    const int status =
        sqlite3_open_v2(uri.c_str(), &connection, flags | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX, nullptr);
    connection_.reset(connection);
    if (status != SQLITE_OK) fail(connection, path_);
    sqlite3_busy_timeout(connection, kBusyMilliseconds);
    if (way == Reading::Private) {
        // In this mode SQLite keeps the index on the heap. The VFS takes no lock, so nobody is really excluded.
        sqlite3_db_config(connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
        executeScript("PRAGMA locking_mode = EXCLUSIVE");
    }
    if (mode != Mode::Create) distrust();
}

/// Nothing in the file's schema gets to run: no views, triggers or virtual tables.
void Database::distrust() {
    sqlite3_db_config(connection_.get(), SQLITE_DBCONFIG_DEFENSIVE, 1, nullptr);
    for (const int feature :
         {SQLITE_DBCONFIG_TRUSTED_SCHEMA, SQLITE_DBCONFIG_ENABLE_VIEW, SQLITE_DBCONFIG_ENABLE_TRIGGER}) {
        sqlite3_db_config(connection_.get(), feature, 0, nullptr);
    }
    sqlite3_drop_modules(connection_.get(), nullptr);
    executeScript("PRAGMA cell_size_check = ON; PRAGMA mmap_size = 0");
}

void Database::executeScript(const char* sql) {
    if (sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr) != SQLITE_OK) fail(connection_.get(), path_);
}

bool isSqliteFile(const Path& path) {
    return !sqliteHeader(path).empty();
}

bool isTraceFile(const Path& path) {
    const std::string header = sqliteHeader(path);
    return !header.empty() && header.substr(kApplicationIdOffset, 4) == "GSTR";
}

bool isLeftOpen(const Path& path) {
    // A writer that closes while a reader is connected stays in WAL mode, but empties its log.
    std::error_code ignored;
    return isInWalMode(path) && !std::filesystem::is_empty(sideFile(path, "-wal"), ignored);
}

void prepareToReplaceTrace(const Path& path) {
    std::error_code ignored;
    const bool isEmptyFile =
        std::filesystem::is_regular_file(path, ignored) && std::filesystem::is_empty(path, ignored);
    if (isPresent(path) && !isEmptyFile && !isTraceFile(path)) {
        throw InputError(path, "it exists and is not a trace, so it is left alone; choose another name");
    }
    for (const auto& [suffix, signature] : kSideFiles) {
        const Path side = Path(path).concat(suffix);
        if (isPresent(side) && !startsAsSideFile(side, signature))
            throw InputError(side,
                             "genscope needs this name for the trace but did not write this file, so it is left alone");
    }
    for (const auto& side : kSideFiles) std::filesystem::remove(Path(path).concat(side.first), ignored);
}

}  // namespace genscope
