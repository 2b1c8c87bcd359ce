#include "core/trace/reader.h"

#include <algorithm>
#include <limits>

#include <fmt/format.h>

#include "core/base/host_memory.h"
#include "core/base/json.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/trace/codec.h"
#include "core/trace/outline_codec.h"
#include "core/trace/validate.h"

namespace genscope {
namespace {

constexpr size_t kRecordsKept = 256;

Path requireTrace(const Path& path) {
    const MappedFile readable(path);
    if (isTraceFile(path)) return path;
    throw InputError(path,
                     isSqliteFile(path) ? "an SQLite database, but not a genscope trace" : "not a genscope trace");
}

/// Runs `read`, and blames the file for whatever it throws.
template <typename Read>
auto guarded(const Path& path, Read read) {
    try {
        return read();
    } catch (const std::bad_alloc&) {
        throw;
    } catch (const std::exception& error) {
        if (std::string_view(error.what()).starts_with(path.string() + ": ")) throw;
        throw InputError(path, "the trace is damaged: " + jsonCause(error));
    }
}

std::shared_ptr<const StepRecord> loadRecord(const Database& database, const StepOutline& outline,
                                             const ModelInfo& model) {
    return guarded(database.path(), [&] {
        Query row =
            database.query("SELECT info, floats FROM steps JOIN details USING (id) WHERE branch = ? AND step = ?",
                           outline.branch, outline.step);
        if (!row.next()) throw std::runtime_error(fmt::format("it lacks the details of step {}", outline.step));
        auto record = std::make_shared<StepRecord>(codec::decode<StepRecord>(row.bytes(0), row.bytes(1)));
        static_cast<StepOutline&>(*record) = outline;
        validate(*record, model);
        return record;
    });
}

/// Every step's outline is held, so this is the limit of a trace's size.
void requireMemoryFor(const Path& path, double steps) {
    constexpr double kLeastBytesOfOutline = 400;
    const int64_t available = availableHostMemory();
    if (steps * kLeastBytesOfOutline <= static_cast<double>(available)) return;
    throw InputError(path, fmt::format("the trace has {:.0f} steps, too many for the {} of memory that is free", steps,
                                       formatBytes(available)));
}

}  // namespace

TraceReader::TraceReader(const Path& path, int64_t branch) : path_(path), branch_(branch) {
    guarded(path, [&] { readHeader(); });
    refresh();
}

const Database& TraceReader::database() const {
    if (!database_) database_ = std::make_unique<Database>(requireTrace(path_), Database::Mode::ReadUntrusted);
    return *database_;
}

void TraceReader::readHeader() {
    Query version = database().query("PRAGMA user_version");
    if (version.next() && version.integer(0) != kTraceFormatVersion) {
        throw InputError(path(), fmt::format("the trace has format version {}, and this genscope reads version {}; "
                                             "use a newer genscope",
                                             version.integer(0), kTraceFormatVersion));
    }
    Query session = database().query("SELECT info FROM session");
    if (!session.next()) throw std::runtime_error("it has no session");
    session_ = codec::decode<SessionInfo>(session.bytes(0));
    readModels();
    model(0);

    readBranches();
    int64_t end = std::numeric_limits<int64_t>::max();
    for (std::optional<int64_t> id = branch_; id;) {
        const auto found = std::ranges::lower_bound(branches_, *id, {}, &Branch::id);
        if (found == branches_.end() || found->id != *id) throw InputError(path(), fmt::format("no branch {}", *id));
        if (found->parent >= found->id) throw std::runtime_error("a branch is older than its parent");
        lineage_.push_back({found->id, {found->firstStep, end}});
        end = std::min(end, found->firstStep);
        id = found->parent;
    }
    std::ranges::reverse(lineage_);

    Query last = database().query("SELECT max(step) FROM steps WHERE branch = ?", branch_);
    if (last.next()) requireMemoryFor(path(), last.real(0) + 1);
}

void TraceReader::readBranches() {
    Query rows = database().query("SELECT id, parent, first_step, label FROM branches WHERE id > ? ORDER BY id",
                                  branches_.empty() ? int64_t{-1} : branches_.back().id);
    while (rows.next()) {
        branches_.push_back({rows.integer(0), rows.optionalInteger(1), rows.integer(2), std::string(rows.bytes(3))});
    }
}

void TraceReader::readModels() {
    const int64_t known = models_.empty() ? -1 : models_.rbegin()->first;
    for (Query rows = database().query("SELECT id, info FROM models WHERE id > ?", known); rows.next();) {
        auto info = codec::decode<ModelInfo>(rows.bytes(1));
        validate(info);
        models_[rows.integer(0)] = std::move(info);
    }
}

const ModelInfo& TraceReader::model(int64_t id) const {
    if (!models_.contains(id)) throw InputError(path(), fmt::format("the trace is damaged: it lacks model {}", id));
    return models_.at(id);
}

bool TraceReader::refresh() {
    const size_t known = steps_.size();
    guarded(path(), [&] {
        readBranches();
        for (const Stretch& stretch : lineage_) readSteps(stretch);
    });
    return steps_.size() > known;
}

void TraceReader::readSteps(const Stretch& stretch) {
    if (steps_.empty()) {
        // Growing by doubling would take half as much memory again.
        Query count = database().query("SELECT count(*) FROM steps WHERE branch = ?", stretch.branch);
        if (count.next()) steps_.reserve(count.integer(0));
    }
    Query rows = database().query(
        "SELECT step, model, cache, row_count, past, fed, failed, seconds, origins, ids, positions, slots, chosen "
        "FROM steps WHERE branch = ? AND step >= ? AND step < ? ORDER BY step",
        stretch.branch, std::max<int64_t>(stretch.steps.begin, std::ssize(steps_)), stretch.steps.end);
    while (rows.next()) {
        StepOutline outline{
            .branch = stretch.branch,
            .step = rows.integer(0),
            .model = rows.integer(1),
            .cache = rows.optionalInteger(2),
            .rows = rows.integer(3),
            .past = rows.integer(4),
            .fed = rows.integer(5),
            .failed = rows.integer(6) != 0,
            .seconds = rows.real(7),
        };
        outline.origins = codec::decodeLetters(rows.bytes(8));
        outline.ids = codec::decodeIntegers(rows.bytes(9));
        outline.positions = codec::decodeIntegers(rows.bytes(10));
        outline.slots = codec::decodeList(rows.bytes(11));
        outline.chosen = codec::decodeList(rows.bytes(12));
        if (outline.step != std::ssize(steps_))
            throw std::runtime_error(fmt::format("it lacks step {}", steps_.size()));
        if (!models_.contains(outline.model)) readModels();
        model(outline.model);
        validate(outline);
        steps_.push_back(std::move(outline));
    }
}

std::shared_ptr<const StepRecord> TraceReader::record(int64_t step) const {
    if (!Range{0, std::ssize(steps_)}.contains(step)) {
        throw InputError(path(), steps_.empty() ? "the trace has no steps"
                                                : fmt::format("no step {}; the last is {}", step, steps_.size() - 1));
    }
    if (const auto kept = records_.find(step); kept != records_.end()) return kept->second;
    return keep(loadRecord(database(), steps_[step], model(steps_[step].model)));
}

std::shared_ptr<const StepRecord> readRecord(const Path& path, const StepOutline& outline, const ModelInfo& model) {
    return loadRecord(Database(requireTrace(path), Database::Mode::ReadUntrusted), outline, model);
}

std::shared_ptr<const StepRecord> TraceReader::keep(std::shared_ptr<const StepRecord> loaded) const {
    const int64_t step = loaded->step;
    if (records_.size() >= kRecordsKept) {
        // Views read a window of steps, so the one furthest away is the least likely to be wanted again.
        const bool firstIsFurthest = step - records_.begin()->first > records_.rbegin()->first - step;
        records_.erase(firstIsFurthest ? records_.begin() : std::prev(records_.end()));
    }
    return records_[step] = std::move(loaded);
}

std::shared_ptr<const StepRecord> TraceReader::recordIfKept(int64_t step) const {
    const auto kept = records_.find(step);
    return kept == records_.end() ? nullptr : kept->second;
}

template <typename Attachment>
std::vector<Attachment> TraceReader::attachments(Range steps) const {
    std::vector<Attachment> found;
    for (const Stretch& stretch : lineage_) {
        Query rows = database().query(
            "SELECT info, floats FROM steps JOIN attachments ON step_id = steps.id "
            "WHERE kind = ? AND branch = ? AND step >= ? AND step < ? ORDER BY step, attachments.id",
            std::string(Attachment::kKind), stretch.branch, std::max(steps.begin, stretch.steps.begin),
            std::min(steps.end, stretch.steps.end));
        guarded(path(), [&] {
            while (rows.next()) validate(found.emplace_back(codec::decode<Attachment>(rows.bytes(0), rows.bytes(1))));
        });
    }
    return found;
}

template std::vector<Verdict> TraceReader::attachments(Range) const;
template std::vector<ReferenceGap> TraceReader::attachments(Range) const;
template std::vector<PinnedTensor> TraceReader::attachments(Range) const;

TokenPieces TraceReader::pieces(int64_t model) const {
    TokenPieces all;
    for (Query rows = database().query("SELECT id, bytes FROM tokens WHERE model = ?", model); rows.next();) {
        all[rows.integer(0)] = rows.bytes(1);
    }
    return all;
}

std::vector<PlacedSegment> TraceReader::segments(Range steps) const {
    std::vector<PlacedSegment> placed;
    for (const Stretch& stretch : lineage_) {
        Query rows = database().query(
            "SELECT step, info, floats FROM segments WHERE branch = ? AND step >= ? AND step < ? ORDER BY id",
            stretch.branch, std::max(steps.begin, stretch.steps.begin), std::min(steps.end, stretch.steps.end));
        guarded(path(), [&] {
            while (rows.next()) {
                placed.push_back({rows.integer(0), codec::decode<Segment>(rows.bytes(1), rows.bytes(2))});
                validate(placed.back().segment);
            }
        });
    }
    return placed;
}

std::optional<std::string> TraceReader::piece(int64_t model, int64_t token) const {
    if (const auto kept = pieces_.find({model, token}); kept != pieces_.end()) return kept->second;
    Query row = database().query("SELECT bytes FROM tokens WHERE model = ? AND id = ?", model, token);
    if (!row.next()) return std::nullopt;
    return pieces_[{model, token}] = row.bytes(0);
}

void TraceReader::exportTo(const Path& target) const {
    const Replacement copy(target);
    const auto failBecause = [&](const std::string& cause) {
        throw InputError(target, "the trace was not exported: " + cause);
    };
    // Causes start with the name of a file, and the user asked about neither the source nor the partial copy.
    const auto withoutFile = [](std::string_view message, const Path& file) {
        return std::string(message.substr(std::min(message.size(), file.string().size() + 2)));
    };
    try {
        database().query("VACUUM INTO ?", copy.partial().string()).next();
    } catch (const InputError& error) {
        const bool created = isPresent(copy.partial());
        failBecause(created ? withoutFile(error.what(), path()) : "its folder is missing or cannot be written to");
    }
    try {
        copy.finish([&] { prepareToReplaceTrace(copy.target()); });
    } catch (const InputError& error) {
        failBecause(withoutFile(error.what(), copy.target()));
    } catch (const std::system_error& error) {
        failBecause(error.code().message());
    }
}

}  // namespace genscope
