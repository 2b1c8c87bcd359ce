#include "core/trace/step_loading.h"

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/trace/codec.h"
#include "core/trace/columns.h"
#include "core/trace/cut.h"
#include "core/trace/upgrade.h"
#include "core/trace/validate.h"

namespace genscope {

Path requireTrace(const Path& path) {
    if (isTraceFile(path)) return path;
    if (isSqliteFile(path)) throw InputError(path, "an SQLite database, but not a genscope trace");
    throw InputError(path, MappedFile(path).bytes().starts_with(kSqliteSignature)
                               ? "SQLite cannot open it: it is cut short, or its path is too long"
                               : "not a genscope trace");
}

std::shared_ptr<const StepRecord> decodeRecord(std::string_view info, std::string_view floats, int64_t version,
                                               const SessionInfo& session, const ModelInfo& model,
                                               const StepOutline& outline, const StepOutline* before) {
    auto record = std::make_shared<StepRecord>(codec::decode<StepRecord>(info, floats));
    static_cast<StepOutline&>(*record) = outline;
    if (record->batch || outline.isServed) expandColumns(*record);
    validate(*record, model);
    if (version == 1) upgrade::addSequences(*record, before, session);
    validateSequences(*record);
    return record;
}

std::shared_ptr<const StepRecord> loadRecord(const Database& database, int64_t version, const SessionInfo& session,
                                             const ModelInfo& model, const StepOutline& outline,
                                             const StepOutline* before) {
    return guarded(database.path(), [&] {
        Query row =
            database.query("SELECT info, floats FROM steps JOIN details USING (id) WHERE branch = ? AND step = ?",
                           outline.branch, outline.step);
        if (!row.next()) throw std::runtime_error(fmt::format("it lacks the details of step {}", outline.step));
        return decodeRecord(row.bytes(0), row.bytes(1), version, session, model, outline, before);
    });
}

std::shared_ptr<const StepRecord> cutTo(std::optional<int64_t> request, std::shared_ptr<const StepRecord> step) {
    return request ? std::make_shared<StepRecord>(cutStep(*step, {*request})) : std::move(step);
}

std::shared_ptr<const StepRecord> readRecord(const StepAddress& address) {
    const Database database(requireTrace(address.path), Database::Mode::ReadUntrusted);
    return cutTo(address.request, loadRecord(database, address.version, address.session, address.model, address.outline,
                                             address.before ? &*address.before : nullptr));
}

}  // namespace genscope
