#include "core/ssh/mirror.h"

#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch.h"

namespace genscope::ssh {
namespace {

void insertRows(Database& trace, const Json& table, const Message& news) {
    static const std::set<std::string> kTables{"session",  "models", "tokens",  "branches",    "segments",
                                               "requests", "steps",  "details", "attachments", "ending"};
    const std::string name = table.at("name");
    if (!kTables.contains(name)) throw std::runtime_error("a trace has no table " + name);
    if (table.at("is_whole")) trace.execute("DELETE FROM " + name);
    for (const Json& row : table.at("rows")) {
        const std::vector<char> marks(row.size(), '?');
        Query insert = trace.query(fmt::format("INSERT OR REPLACE INTO {} VALUES ({})", name, fmt::join(marks, ",")));
        int index = 0;
        for (const Json& value : row) {
            ++index;
            if (value.is_number_integer()) insert.bind(index, value.get<int64_t>());
            if (value.is_number_float()) insert.bind(index, value.get<double>());
            if (value.contains("text")) insert.bind(index, news.bytesAt(value["text"]));
            if (value.contains("blob")) insert.bind(index, Blob{news.bytesAt(value["blob"])});
        }
        insert.next();
    }
}

/// Gives its new name, NAME.earlier.gstrace or the like. Empty if no trace is there.
Path setAside(const Path& trace) {
    if (!isTraceFile(trace)) return {};
    const WriterLock lock(trace);
    Path aside;
    for (int number = 1; aside.empty() || isPresent(aside); ++number)
        aside = Path(trace).replace_extension(
            fmt::format(".earlier{}{}", number > 1 ? std::to_string(number) : "", trace.extension().string()));
    for (const char* side : {"", "-wal", "-shm"}) {
        if (isPresent(Path(trace).concat(side)))
            std::filesystem::rename(Path(trace).concat(side), Path(aside).concat(side));
    }
    return aside;
}

}  // namespace

void Mirror::apply(const Message& news) {
    static const std::regex kSuffix(kMemberSuffix);
    const Json& fields = news.fields;
    const std::string suffix = fields.at("suffix");
    if (!std::regex_match(suffix, kSuffix)) throw std::runtime_error("no trace of a run has the suffix " + suffix);
    const Path path = trace_.parent_path() / trace_.stem().concat(suffix).concat(trace_.extension().string());
    if (keepsEarlier_ && !earlier_.contains(suffix)) earlier_[suffix] = setAside(path);
    if (fields.contains("unreadable")) {
        // An empty file in its place keeps the run from passing for clean.
        log::warn(fields["unreadable"].get<std::string>());
        if (!isPresent(path)) createFile(path, {}, kOwnerOnly);
        return;
    }
    if (fields.at("starts")) {
        open_.erase(suffix);
        open_.emplace(suffix, std::make_unique<TraceFile>(path));
    }
    TraceFile& file = *open_.at(suffix);
    file.begin();
    for (const Json& table : fields.at("tables")) insertRows(file.database(), table, news);
    if (!fields.at("commits")) return;
    file.commit();
    file.emptyLogIfDue();
    if (!fields.at("closes")) return;
    const bool hasCalls = file.database().query("SELECT 1 FROM steps WHERE fed > 0").next();
    open_.erase(suffix);
    // The user has named only the first trace, so only that one is theirs to replace.
    const Path aside = keepsEarlier_ ? std::exchange(earlier_[suffix], {}) : Path();
    if (!aside.empty() && suffix.empty() && hasCalls) {
        for (const char* side : {"", "-wal", "-shm"}) std::filesystem::remove(Path(aside).concat(side));
    } else if (!aside.empty()) {
        log::warn(fmt::format("the earlier {} is kept as {}", path.filename().string(), aside.filename().string()));
    }
}

void Mirror::abandon(const std::string& why) {
    for (const auto& [suffix, file] : std::exchange(open_, {})) {
        try {
            file->rollBack();
            Database& trace = file->database();
            // An idle worker's ending counts only once the worker is gone, which nobody here has seen.
            if (Query row = trace.query("SELECT info FROM ending");
                row.next() && !codec::decode<Ending>(row.bytes(0)).idle)
                continue;
            file->inTransaction([&] { addLoss(trace, why); });
        } catch (const std::exception& error) {
            log::debug(error.what());  // without an ending, it is incomplete all the same
        }
    }
}

}  // namespace genscope::ssh
