#include "core/trace/reader.h"

#include <algorithm>
#include <limits>

#include <fmt/format.h>

#include "core/base/home.h"
#include "core/base/host_memory.h"
#include "core/base/json.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/trace/codec.h"
#include "core/trace/describe.h"
#include "core/trace/outline_codec.h"
#include "core/trace/secrets.h"
#include "core/trace/step_loading.h"
#include "core/trace/upgrade.h"
#include "core/trace/validate.h"
#include "core/trace/writer_lock.h"

namespace genscope {
namespace {

/// Messages start with the name of a file.
std::string withoutFile(std::string_view message, const Path& file) {
    return std::string(message.substr(std::min(message.size(), file.string().size() + 2)));
}

int64_t firstStepOf(int64_t stored) {
    if (!Range{0, int64_t{1} << 31}.contains(stored)) throw std::runtime_error("a step's number is out of range");
    return stored;
}

/// Every step's outline is held, so this is the limit of a trace's size.
void requireMemoryFor(const Path& path, double steps) {
    constexpr double kLeastBytesOfOutline = 400;
    const int64_t available = availableHostMemory();
    if (steps * kLeastBytesOfOutline <= static_cast<double>(available)) return;
    throw InputError(path, fmt::format("the trace has {:.0f} steps, too many for the {} of memory that is free", steps,
                                       formatBytes(available)));
}

/// A note or a name that the user has rewritten or removed must not travel with the trace.
bool dropReplacedWords(Database& copy) {
    copy.execute(
        "DELETE FROM attachments WHERE kind IN (?1, ?2) AND id NOT IN "
        "(SELECT max(id) FROM attachments WHERE kind IN (?1, ?2) GROUP BY step_id, kind)",
        std::string(Note::kKind), std::string(BranchName::kKind));
    Query dropped = copy.query("SELECT changes()");
    return dropped.next() && dropped.integer(0) > 0;
}

}  // namespace

TraceReader::TraceReader(const Path& path, int64_t branch) : TraceReader(path, branch, std::nullopt) {}

TraceReader::TraceReader(const Path& path, int64_t branch, std::optional<int64_t> request, const Progress& progress)
    : path_(path), branch_(branch), onlyRequest_(request) {
    guarded(path, [&] { readHeader(); });
    refresh(progress);
    const auto feeds = [](const StepOutline& step) { return step.fed > 0; };
    if (request && std::ranges::none_of(steps_, feeds))
        throw InputError(path, fmt::format("no step of an inference server served request {}", *request));
}

const Database& TraceReader::database() const {
    if (!database_) database_ = std::make_unique<Database>(requireTrace(path_), Database::Mode::ReadUntrusted);
    return *database_;
}

void TraceReader::readHeader() {
    Query version = database().query("PRAGMA user_version");
    version_ = version.next() ? version.integer(0) : 0;
    if (!Range{1, kTraceFormatVersion + 1}.contains(version_)) {
        throw InputError(path(), fmt::format("the trace has format version {}, and this genscope reads 1 to {}; "
                                             "use a newer genscope",
                                             version_, kTraceFormatVersion));
    }
    Query session = database().query("SELECT info FROM session");
    if (!session.next()) throw std::runtime_error("it has no session");
    session_ = codec::decode<SessionInfo>(session.bytes(0));
    if (upgrade::isOfFirstRecorder(session_))
        session_.verifies = database().query("SELECT 1 FROM attachments WHERE kind LIKE 'reference%'").next();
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

    if (!session_.keeps.empty()) {
        Query first = database().query("SELECT min(step) FROM steps WHERE branch = 0");
        steps_ = Outlines(first.next() ? firstStepOf(first.integer(0)) : 0);
    }
    if (onlyRequest_) {
        const auto asked = request(*onlyRequest_);
        requestHasEnded_ = !asked;
        uncut_ = steps_ = Outlines(std::max(asked ? firstStepOf(asked->step) : 0, steps_.first()));
    }
    Query last = database().query("SELECT max(step) FROM steps WHERE branch = ?", branch_);
    if (last.next()) requireMemoryFor(path(), last.real(0) + 1 - static_cast<double>(steps_.first()));
}

void TraceReader::readBranches() {
    Query rows = database().query("SELECT id, parent, first_step, label FROM branches WHERE id > ? ORDER BY id",
                                  branches_.empty() ? int64_t{-1} : branches_.back().id);
    while (rows.next()) {
        branches_.push_back({rows.integer(0), rows.optionalInteger(1), rows.integer(2), std::string(rows.bytes(3))});
        Query name = database().query(
            "SELECT info FROM steps JOIN attachments ON step_id = steps.id "
            "WHERE kind = ? AND branch = ? AND step = ? ORDER BY attachments.id DESC",
            std::string(BranchName::kKind), branches_.back().id, branches_.back().firstStep);
        if (name.next()) branches_.back().label = codec::decode<BranchName>(name.bytes(0)).name;
    }
}

void TraceReader::readModels() {
    // A recorder describes its model again once it has seen it run.
    const int64_t known = steps_.empty() ? -1 : models_.rbegin()->first;
    for (Query rows = database().query("SELECT id, info FROM models WHERE id > ?", known); rows.next();) {
        auto info = codec::decode<ModelInfo>(rows.bytes(1));
        validate(info);
        info.path = withHomeExpanded(info.path);
        models_[rows.integer(0)] = std::move(info);
    }
}

const ModelInfo& TraceReader::model(int64_t id) const {
    if (!models_.contains(id)) throw InputError(path(), fmt::format("the trace is damaged: it lacks model {}", id));
    return models_.at(id);
}

std::optional<bool> TraceReader::isComplete() const {
    if (version_ == 1) return isLeftOpen(path_) ? std::optional(false) : std::nullopt;
    if (ending_ && !ending_->idle) return true;
    return lastWriterOf(path_).isRunning ? isOwn_ : ending_.has_value();
}

bool TraceReader::mayLackSteps() const {
    const auto stored = storesVerdict(session_) ? attachments<Verdict>() : std::vector<Verdict>();
    return isComplete() == false || !damage_.empty() || !ending().lost.empty() ||
           (session_.keeps == kLatestSteps && steps_.first() > 0) ||
           (!stored.empty() && stored.back().complete == false);
}

bool TraceReader::refresh(const Progress& progress) {
    const size_t known = steps_.size();
    guarded(path(), [&] {
        // The ending first, so that no step can come after it unseen.
        if (version_ > 1 && (!ending_ || ending_->idle)) {
            Query ending = database().query("SELECT info FROM ending");
            ending_ = ending.next() ? std::optional(codec::decode<Ending>(ending.bytes(0))) : std::nullopt;
            if (ending_ && upgrade::isOfFirstRecorder(session_)) upgrade::sortRemarks(*ending_);
        }
        readBranches();
        if (onlyRequest_) return readStepsOfRequest(progress);
        for (const Stretch& stretch : lineage_) readSteps(stretch);
        if (!damage_.empty() && damage_.size() == steps_.all().size()) requireReadable(steps_.first());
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
        if (steps_.empty()) readModels();
        if (rows.integer(0) > std::ssize(steps_))
            requireMemoryFor(path(), rows.real(0) - static_cast<double>(steps_.first()));
        while (std::ssize(steps_) < rows.integer(0))
            addDamaged(stretch.branch, fmt::format("it lacks step {}", steps_.size()));
        if (rows.integer(0) != std::ssize(steps_)) throw std::runtime_error("two steps have the same number");
        try {
            steps_.add(readOutline(rows, stretch.branch));
        } catch (const std::bad_alloc&) {
            throw;
        } catch (const std::exception& error) {
            addDamaged(stretch.branch, jsonCause(error));
        }
    }
}

void TraceReader::readStepsOfRequest(const Progress& progress) {
    Query rows = database().query(
        "SELECT step, model, cache, row_count, past, fed, failed, seconds, origins, ids, positions, slots, chosen, "
        "info, "
        "floats FROM steps JOIN details USING (id) WHERE branch = ? AND step >= ? ORDER BY step",
        branch_, int64_t{std::ssize(steps_)});
    while (!requestHasEnded_ && rows.next() && rows.integer(0) == std::ssize(steps_)) {
        report(progress, 0, 1);
        try {
            const StepOutline outline = readOutline(rows, branch_);
            const auto step = decodeRecord(rows.bytes(13), rows.bytes(14), version_, session_, model(outline.model),
                                           outline, nullptr);
            requestHasEnded_ = step->pool && std::ranges::count(step->pool->ended, *onlyRequest_) > 0;
            if (requestHasEnded_) return;
            steps_.add(static_cast<const StepOutline&>(*cutTo(onlyRequest_, step)));
            uncut_.add(outline);
        } catch (const std::runtime_error& error) {
            uncut_.add({});
            addDamaged(branch_, jsonCause(error));
        }
    }
}

StepOutline TraceReader::readOutline(const Query& row, int64_t branch) {
    StepOutline outline{
        .branch = branch,
        .step = row.integer(0),
        .model = row.integer(1),
        .cache = row.optionalInteger(2),
        .rows = row.integer(3),
        .past = row.integer(4),
        .fed = row.integer(5),
        .failed = row.integer(6) != 0,
        .seconds = row.real(7),
    };
    outline.origins = codec::decodeLetters(row.bytes(8));
    outline.isServed = outline.origins.empty();
    outline.ids = codec::decodeIntegers(row.bytes(9));
    outline.positions = codec::decodeIntegers(row.bytes(10));
    outline.slots = codec::decodeList(row.bytes(11));
    outline.chosen = codec::decodeList(row.bytes(12));
    if (!models_.contains(outline.model)) readModels();
    if (!models_.contains(outline.model)) throw std::runtime_error(fmt::format("it lacks model {}", outline.model));
    validate(outline);
    return outline;
}

void TraceReader::addDamaged(int64_t branch, const std::string& cause) {
    damage_[std::ssize(steps_)] = cause;
    steps_.add(emptyOutline(branch, std::ssize(steps_)));
}

void TraceReader::requireSteps() const {
    if (!steps_.empty()) return;
    throw InputError(path(), isComplete() == false ? "the trace has no steps, and is incomplete: " + describeUnclosed()
                                                   : "the trace has no steps");
}

void TraceReader::requireReadable(int64_t step) const {
    requireSteps();
    if (0 <= step && step < steps_.first())
        throw InputError(path(), fmt::format("no step {}; the first is {}", step, steps_.first()));
    if (!steps_.numbers().contains(step))
        throw InputError(path(), fmt::format("no step {}; the last is {}", step, steps_.size() - 1));
    if (damage_.contains(step)) throw InputError(path(), "the trace is damaged: " + damage_.at(step));
}

std::shared_ptr<const StepRecord> TraceReader::record(int64_t step) const {
    requireReadable(step);
    if (const auto kept = records_.find(step); kept != records_.end()) return kept->second;
    return keep(cutTo(onlyRequest_, loadRecord(database(), version_, session_, model(steps_[step].model), stored(step),
                                               step > 0 ? &steps_[step - 1] : nullptr)));
}

std::shared_ptr<const StepRecord> TraceReader::recordOrStandIn(int64_t step) const try {
    return record(step);
} catch (const InputError& error) {
    if (!Range{0, std::ssize(steps_)}.contains(step)) throw;
    auto standIn = std::make_shared<StepRecord>(StepRecord{emptyOutline(steps_[step].branch, step)});
    standIn->isStandIn = true;
    standIn->sequences.emplace_back();
    standIn->remarks = {fmt::format("step {} was left out, because {}", step, withoutFile(error.what(), path()))};
    return standIn;
}

void TraceReader::scan(Range steps, const std::function<bool(const std::shared_ptr<const StepRecord>&)>& visit) const {
    // While it is open the file stays locked, and locking it anew takes as long as judging a small step.
    std::optional<Query> rows;
    const auto readNext = [&](int64_t step) {
        requireReadable(step);
        const StepOutline& outline = stored(step);
        const StepOutline* before = step > 0 ? &steps_[step - 1] : nullptr;
        if (!rows || before == nullptr || before->branch != outline.branch) {
            rows.emplace(
                database().query("SELECT step, info, floats FROM steps JOIN details USING (id) "
                                 "WHERE branch = ? AND step >= ? ORDER BY step",
                                 outline.branch, step));
        }
        if (!rows->next() || rows->integer(0) != step) throw std::runtime_error("it lacks a step's details");
        return cutTo(onlyRequest_, decodeRecord(rows->bytes(1), rows->bytes(2), version_, session_,
                                                model(outline.model), outline, before));
    };
    for (int64_t step = std::max(steps.begin, steps_.first()); step < steps.end; ++step) {
        std::shared_ptr<const StepRecord> next;
        try {
            // A lone step is a live run's latest, which others read too.
            next = steps.size() == 1 ? record(step) : guarded(path(), [&] { return readNext(step); });
        } catch (const InputError&) {
            rows.reset();
            next = recordOrStandIn(step);
        }
        if (!visit(next)) return;
    }
}

StepAddress TraceReader::addressOf(int64_t step) const {
    requireReadable(step);
    return {path_,        version_,
            session_,     model(steps_[step].model),
            stored(step), step > 0 ? std::optional(steps_[step - 1]) : std::nullopt,
            onlyRequest_};
}

std::shared_ptr<const StepRecord> TraceReader::keep(std::shared_ptr<const StepRecord> loaded) const {
    const int64_t step = loaded->step;
    if (std::ssize(records_) >= kRecordsKept) {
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

void TraceReader::exportTo(const Path& target, const std::function<void(Database&)>& amend) const {
    const Replacement copy(target, kOwnerOnly);
    const auto failBecause = [&](const std::string& cause) {
        throw InputError(target, "the trace was not exported: " + cause);
    };
    try {
        copy.create();
        database().query("VACUUM INTO ?", copy.partial().string()).next();
        Database made(copy.partial(), Database::Mode::Amend);
        made.executeScript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; BEGIN");
        if (isComplete().value_or(false))
            made.execute("INSERT INTO ending SELECT '{}' WHERE NOT EXISTS (SELECT * FROM ending)");
        if (version_ > 1 && isComplete() == false) made.execute("DELETE FROM ending");
        const bool wasMasked = maskSecrets(made, version_);
        if (amend) amend(made);
        const bool hadOldWords = dropReplacedWords(made);
        made.executeScript("COMMIT");
        // What was deleted or replaced would otherwise stay in the file's free space.
        if (amend || wasMasked || hadOldWords) made.executeScript("VACUUM");
    } catch (const InputError& error) {
        failBecause(error.cause());
    } catch (const std::system_error&) {
        failBecause("its folder is missing or cannot be written to");
    }
    try {
        const WriterLock lock(copy.target());
        copy.finish([&] { prepareToReplaceTrace(copy.target()); });
    } catch (const InputError& error) {
        failBecause(withoutFile(error.what(), copy.target()));
    } catch (const std::system_error& error) {
        failBecause(error.code().message());
    }
}

}  // namespace genscope
