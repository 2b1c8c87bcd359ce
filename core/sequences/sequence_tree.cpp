#include "core/sequences/sequence_tree.h"

#include <algorithm>
#include <bit>

namespace genscope {
namespace {

std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
    hash = (hash ^ (value + 1)) * 0x9E3779B97F4A7C15U;
    return hash ^ hash >> 29;
}

}  // namespace

SequenceTree::SequenceTree(const TraceReader& trace, bool takesAll)
    : trace_(trace), takesAll_(takesAll), segments_(trace.segments()) {}

std::span<const float> SequenceTree::embeddingOf(const Node& node) const {
    if (node.id != kNoToken || !Range{0, std::ssize(segments_)}.contains(node.segment)) return {};
    const FloatArray& rows = segments_[node.segment].segment.embeddings;
    if (rows.shape.empty() || !Range{0, rows.shape[0]}.contains(node.segmentRow)) return {};
    return std::span(rows.values).subspan(node.segmentRow * rows.shape[1], rows.shape[1]);
}

std::vector<int64_t> SequenceTree::pathTo(int64_t node) const {
    std::vector<int64_t> path;
    for (; node != kNone; node = nodes_[node].parent) path.push_back(node);
    std::ranges::reverse(path);
    return path;
}

std::vector<Segment> SequenceTree::segmentsOf(std::span<const int64_t> path) const {
    std::vector<Segment> segments;
    for (const int64_t index : path) {
        const Node& node = nodes_[index];
        const auto kind = node.id == kNoToken ? Segment::Kind::Embeddings : Segment::Kind::Ids;
        if (segments.empty() || segments.back().kind != kind) segments.push_back({.kind = kind, .source = "the trace"});
        Segment& segment = segments.back();
        if (node.id != kNoToken) {
            segment.ids.push_back(node.id);
            continue;
        }
        const auto row = embeddingOf(node);
        segment.embeddings.values.insert(segment.embeddings.values.end(), row.begin(), row.end());
        segment.embeddings.shape = {lengthOf(segment) + 1, std::ssize(row)};
    }
    return segments;
}

int64_t SequenceTree::childOf(int64_t parent, const Entry& entry, int64_t model) {
    Node node{parent, parent == kNone ? 0 : nodes_[parent].position + 1, entry.id, entry.segment.value_or(kNone),
              entry.segmentRow};
    node.hash = mixed(parent == kNone ? mixed(0, takesAll_ ? 0 : model) : nodes_[parent].hash, node.id);
    node.idsHash = mixed(parent == kNone ? 1 : nodes_[parent].idsHash, node.id);
    if (node.id == kNoToken && embeddingOf(node).empty()) return kNone;
    for (const float value : embeddingOf(node)) node.hash = mixed(node.hash, std::bit_cast<std::uint32_t>(value));
    const auto [known, isNew] = byHash_.try_emplace(node.hash, nodes_.size());
    if (isNew) nodes_.push_back(node);
    return known->second;
}

void SequenceTree::placeIntended(const StepRecord& step, const FedSequence& fedSequence, std::span<int64_t> places) {
    const int64_t row = fedSequence.row;
    const auto sequence = ledger_.input(row);
    intended_.resize(std::max(std::ssize(intended_), row + 1));
    std::vector<int64_t>& path = intended_[row];
    while (path.size() < sequence.size()) {
        const bool isBroken = !path.empty() && path.back() == kNone;
        path.push_back(isBroken ? kNone
                                : childOf(path.empty() ? kNone : path.back(), sequence[path.size()], step.model));
    }
    const auto fed = std::span(fedSequence.held->entries).last(fedSequence.fed);
    const int64_t reached = ledger_.taken(fedSequence) + std::ranges::count_if(fed, &Entry::isContent);
    int64_t position = step.choseAny() ? std::ssize(path) : std::min(reached, std::ssize(path));
    for (int64_t index = fedSequence.fed - 1; index >= 0 && position > 0; --index) {
        if (fed[index].isContent()) places[index] = path[--position];
    }
}

int64_t SequenceTree::placePrefixHit(const History& held, int64_t last, int64_t model) {
    int64_t node = kNone;
    for (int64_t slot = 0; slot <= last && (slot == 0 || node != kNone); ++slot) {
        const Entry& asked = held.at(slot);
        const auto fed = asked.id == kNoToken ? rowsFed_.find(asked.digest) : rowsFed_.end();
        node = childOf(node, fed == rowsFed_.end() ? asked : fed->second, model);
    }
    return node;
}

void SequenceTree::placeAsFed(const StepRecord& step, const FedSequence& sequence, std::span<int64_t> places) {
    const History& held = *sequence.held;
    const bool hasAdapter = step.pool && sequence.asked != nullptr && !sequence.asked->attachments.empty();
    const bool isPlain = (takesAll_ || step.seesAhead.empty()) && step.ids.shape.size() != 3 && !hasAdapter;
    for (int64_t index = 0; index < sequence.fed; ++index) {
        const Entry& entry = sequence.at(index);
        bySerial_.resize(std::max(std::ssize(bySerial_), entry.serial + 1), kNone);
        if (step.pool && entry.isRow()) rowsFed_.try_emplace(entry.digest, entry);
        const bool isPatch = !takesAll_ && step.positionAxes() > 1 && !entry.position;
        if (!isPlain || !entry.isContent() || isPatch) continue;
        const auto before = held.realBefore(sequence.past + index);
        const int64_t parent = !before || !held.knows(*before) ? kNone
                               : held.at(*before).serial < 0   ? placePrefixHit(held, *before, step.model)
                                                               : bySerial_[held.at(*before).serial];
        const std::optional<int64_t> meant = takesAll_ ? parentMeant(step, sequence.row, entry, parent) : std::nullopt;
        if (!before || parent != kNone || meant)
            places[index] = bySerial_[entry.serial] = childOf(meant.value_or(parent), entry, step.model);
        if (takesAll_) lastFed_[{step.model, sequence.row}] = places[index];
    }
}

/// Where a cache has lost a past or holds a foreign one, the position id still says what the token follows.
std::optional<int64_t> SequenceTree::parentMeant(const StepRecord& step, int64_t row, const Entry& entry,
                                                 int64_t byCache) const {
    if (step.pool || !entry.position || std::ssize(step.sequences) != step.rows) return std::nullopt;
    const auto last = lastFed_.find({step.model, row});
    if (last == lastFed_.end()) return entry.position == 0 ? std::optional(kNone) : std::nullopt;
    const bool follows = last->second != kNone && nodes_[last->second].position + 1 == entry.position;
    return follows && (byCache == kNone || nodes_[byCache].position + 1 != entry.position) ? std::optional(last->second)
                                                                                           : std::nullopt;
}

std::vector<int64_t> SequenceTree::add(const std::shared_ptr<const StepRecord>& step) {
    std::vector<Segment> appended;
    for (; segmentsAdded_ < segments_.size() && segments_[segmentsAdded_].step <= step->step; ++segmentsAdded_) {
        if (trace_.session().holdsSequence) appended.push_back(segments_[segmentsAdded_].segment);
    }
    for (const SequenceRecord& sequence : step->sequences) {
        if (!step->pool || !sequence.request || ledger_.findRequest(*sequence.request) != nullptr) continue;
        if (auto request = trace_.request(*sequence.request)) ledger_.addRequest(std::move(*request));
    }
    ledger_.begin(step, appended);
    std::vector<int64_t> places(step->rows * step->fed, kNone);
    for (const FedSequence& sequence : ledger_.sequences()) {
        const auto own = std::span(places).subspan(sequence.row * step->fed + sequence.begin, sequence.fed);
        ledger_.knowsInput() ? placeIntended(*step, sequence, own) : placeAsFed(*step, sequence, own);
    }
    ledger_.end();
    return places;
}

}  // namespace genscope
