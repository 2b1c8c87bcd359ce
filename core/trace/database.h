#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/base/error.h"
#include "core/base/shape.h"

struct sqlite3;
struct sqlite3_stmt;

namespace genscope {

inline constexpr int64_t kTraceApplicationId = 0x47535452;
inline constexpr int64_t kTraceFormatVersion = 2;
inline constexpr std::string_view kSqliteSignature = "SQLite format 3";

struct Blob {
    std::string_view bytes;

    static Blob of(std::span<const float> floats) {
        return {{reinterpret_cast<const char*>(floats.data()), floats.size_bytes()}};
    }
};

/// One SQL statement, bound and ready to step. Failures throw `InputError`, naming the database's file.
/// It must not outlive its database.
class Query {
public:
    Query(Query&&) = default;
    Query& operator=(Query&&) = delete;
    ~Query();

    /// For a statement whose values are not known when it is compiled. They count from 1, and are NULL until bound.
    void bind(int index, int64_t value);
    void bind(int index, std::optional<int64_t> value);
    void bind(int index, double value);
    void bind(int index, const std::string& text);
    void bind(int index, Blob blob);

    /// Moves to the next row of the result; false when there is none.
    bool next();

    int64_t integer(int column) const;
    std::optional<int64_t> optionalInteger(int column) const;
    double real(int column) const;
    /// Text or a blob, valid until `next`.
    std::string_view bytes(int column) const;

private:
    friend class Database;
    using Statement = std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>;
    using Statements = std::multimap<std::string, Statement, std::less<>>;  // by their SQL

    Query(sqlite3* connection, const Path& path, Statements& idle, std::string_view sql);
    sqlite3_stmt* statement() const { return borrowed_.mapped().get(); }
    void check(int status) const;

    sqlite3* connection_;
    const Path* path_;
    Statements* idle_;
    Statements::node_type borrowed_;
};

/// A connection to one SQLite file, for one thread at a time.
class Database {
public:
    /// `Amend` is for adding to a copy of a file that may be a stranger's.
    enum class Mode { Create, ReadUntrusted, Amend };

    Database(Path path, Mode mode);

    const Path& path() const { return path_; }
    void executeScript(const char* sql);

    template <typename... Values>
    Query query(std::string_view sql, const Values&... values) const {
        Query prepared(connection_.get(), path_, idle_, sql);
        [[maybe_unused]] int index = 0;
        (prepared.bind(++index, values), ...);
        return prepared;
    }

    template <typename... Values>
    void execute(std::string_view sql, const Values&... values) {
        query(sql, values...).next();
    }

private:
    void distrust();

    Path path_;
    std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
    mutable Query::Statements idle_;  // each step repeats the same few, so they stay prepared
};

/// Judged by the first bytes, which is safe on a trace that this process has open. A missing or unreadable file is
/// not one.
bool isSqliteFile(const Path& path);
bool isTraceFile(const Path& path);
/// Whether its files show that its writer has not closed it.
bool isLeftOpen(const Path& path);

/// What may follow NAME in the name of a run's trace: [.rankR][.N].
inline constexpr const char* kMemberSuffix = R"((\.rank\d{1,9})?(\.\d{1,9})?)";

/// Makes room for a new trace by removing an old one's side files. Refuses to let anything but a trace be replaced.
/// The caller holds the `WriterLock`.
void prepareToReplaceTrace(const Path& path);

}  // namespace genscope
