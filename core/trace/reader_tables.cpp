#include "core/trace/codec.h"
#include "core/trace/reader.h"
#include "core/trace/step_loading.h"
#include "core/trace/upgrade.h"
#include "core/trace/validate.h"

/// What a reader takes from the tables beside the steps: attachments, requests, segments and tokens.
namespace genscope {
namespace {

Request requestIn(const Query& row) {
    auto request = codec::decode<Request>(row.bytes(2));
    request.id = row.integer(0);
    request.step = row.integer(1);
    validate(request);
    return request;
}

}  // namespace

template <typename Attachment>
std::vector<Attachment> TraceReader::attachments(Range steps) const {
    std::vector<Attachment> found;
    // They count positions in the whole batch.
    constexpr bool kIsOfModel = std::is_same_v<Attachment, Rounding> || std::is_same_v<Attachment, ModelContents>;
    for (const Stretch& stretch : onlyRequest_ && !kIsOfModel ? std::vector<Stretch>() : lineage_) {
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
template std::vector<ReferenceOutput> TraceReader::attachments(Range) const;
template std::vector<Rounding> TraceReader::attachments(Range) const;
template std::vector<Diagnosis> TraceReader::attachments(Range) const;
template std::vector<PinnedTensor> TraceReader::attachments(Range) const;
template std::vector<SavedTensor> TraceReader::attachments(Range) const;
template std::vector<Note> TraceReader::attachments(Range) const;
template std::vector<ModelContents> TraceReader::attachments(Range) const;
template std::vector<OperationSlice> TraceReader::attachments(Range) const;
template std::vector<Testimony> TraceReader::attachments(Range) const;

std::map<int64_t, std::string> TraceReader::notes() const {
    std::map<int64_t, std::string> found;
    for (const Note& note : attachments<Note>()) {
        found[note.step] = note.text;
        if (note.isRemoved || !steps_.numbers().contains(note.step)) found.erase(note.step);
    }
    return found;
}

const std::map<int64_t, Request>& TraceReader::inferredRequests() const {
    for (; version_ == 1 && stepsInferredFrom_ < std::ssize(steps_); ++stepsInferredFrom_)
        upgrade::addRequests(*recordOrStandIn(stepsInferredFrom_), inferredRequests_);
    return inferredRequests_;
}

std::vector<Request> TraceReader::requests() const {
    if (const auto one = onlyRequest_ ? request(*onlyRequest_) : std::nullopt) return {*one};
    std::map<int64_t, Request> found = inferredRequests();
    for (const Stretch& stretch : version_ == 1 ? std::vector<Stretch>() : lineage_) {
        Query rows = database().query("SELECT id, step, info FROM requests WHERE branch = ? AND step >= ? AND step < ?",
                                      stretch.branch, stretch.steps.begin, stretch.steps.end);
        guarded(path(), [&] {
            while (rows.next()) found[rows.integer(0)] = requestIn(rows);
        });
    }
    std::vector<Request> ordered;
    ordered.reserve(found.size());
    for (auto& entry : found) ordered.push_back(std::move(entry.second));
    return ordered;
}

std::optional<Request> TraceReader::request(int64_t id) const {
    if (const auto found = inferredRequests().find(id); found != inferredRequests_.end()) return found->second;
    for (auto stretch = lineage_.rbegin(); version_ > 1 && stretch != lineage_.rend(); ++stretch) {
        Query row = database().query("SELECT id, step, info FROM requests WHERE branch = ? AND id = ? AND step < ?",
                                     stretch->branch, id, stretch->steps.end);
        if (row.next()) return guarded(path(), [&] { return requestIn(row); });
    }
    return std::nullopt;
}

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

}  // namespace genscope
