#include "core/ssh/mirror.h"

#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/log.h"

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

}  // namespace

void Mirror::apply(const Message& news) {
    static const std::regex kSuffix(kMemberSuffix);
    const Json& fields = news.fields;
    const std::string suffix = fields.at("suffix");
    if (!std::regex_match(suffix, kSuffix)) throw std::runtime_error("no trace of a run has the suffix " + suffix);
    if (fields.at("starts")) {
        open_.erase(suffix);
        const Path name = trace_.stem().concat(suffix).concat(trace_.extension().string());
        open_.emplace(suffix, std::make_unique<TraceFile>(trace_.parent_path() / name));
    }
    TraceFile& file = *open_.at(suffix);
    file.begin();
    for (const Json& table : fields.at("tables")) insertRows(file.database(), table, news);
    if (!fields.at("commits")) return;
    file.commit();
    file.emptyLogIfDue();
    if (fields.at("closes")) open_.erase(suffix);
}

void Mirror::abandon(const std::string& why) {
    for (const auto& [suffix, file] : std::exchange(open_, {})) {
        try {
            file->rollBack();
            Database& trace = file->database();
            Ending ending;
            if (Query row = trace.query("SELECT info FROM ending"); row.next()) {
                ending = codec::decode<Ending>(row.bytes(0));
                // An idle worker's ending counts only once the worker is gone, which nobody here has seen.
                if (!std::exchange(ending.idle, false)) continue;
            }
            ending.lost.push_back(why);
            file->inTransaction([&] {
                trace.execute("DELETE FROM ending");
                trace.execute("INSERT INTO ending VALUES (?)", codec::encode(ending).json);
            });
        } catch (const std::exception& error) {
            log::debug(error.what());  // without an ending, it is incomplete all the same
        }
    }
}

}  // namespace genscope::ssh
