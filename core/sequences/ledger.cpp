#include "core/sequences/ledger.h"

#include <algorithm>
#include <bit>

namespace genscope {
namespace {

/// In positions, of about 100 bytes each.
constexpr int64_t kMostWeight = int64_t{1} << 20;
constexpr size_t kFewestKept = 16;

/// An image's patches have a position on each axis, and no one number stands for them.
std::optional<int64_t> plainPosition(const StepRecord& step, int64_t row, int64_t index) {
    if (!step.appliedPositions.values.empty()) {
        const int64_t applied = step.appliedPositions.values[row * step.fed + index];
        return applied < 0 ? std::nullopt : std::optional(applied);
    }
    if (step.positions.shape.empty() || step.positions.shape.back() != step.fed) return std::nullopt;
    const auto position = step.positionAt(row, index);
    for (int64_t axis = 1; position && axis < step.positionAxes(); ++axis) {
        if (step.positionAt(row, index, axis) != position) return std::nullopt;
    }
    return position;
}

Entry entryOf(const StepRecord& step, int64_t row, int64_t index) {
    Entry entry{.origin = step.originAt(row, index), .id = step.idAt(row, index)};
    entry.position = plainPosition(step, row, index);
    entry.step = step.step;
    if (const FedEmbedding* embedding = step.findEmbedding(row, index)) {
        entry.digest = embedding->digest;
        entry.standsFor = embedding->token.value_or(kNoToken);
        entry.segment = embedding->segment;
        entry.segmentRow = embedding->segmentRow.value_or(index);
    }
    return entry;
}

Digest digestOf(std::span<const Frequencies> tables) {
    std::uint64_t hash = 0;
    for (const Frequencies& table : tables) {
        for (const float value : table.values) hash = hash * 0x9E3779B97F4A7C15U + std::bit_cast<std::uint32_t>(value);
    }
    return Digest{hash};
}

void addPredictions(const RowRecord* outcome, const SequenceRecord& sequence, std::span<Entry> fed) {
    if (outcome == nullptr || !outcome->choiceIndex || outcome->top.ids.empty()) return;
    int64_t offset = *outcome->choiceIndex - sequence.begin;
    fed[offset].likeliest = outcome->top.ids[0];
    for (auto id = outcome->likeliest.rbegin(); id != outcome->likeliest.rend() && offset > 0; ++id)
        fed[--offset].likeliest = *id;
}

}  // namespace

std::vector<Entry> entriesOf(const Prompt& prompt) {
    std::vector<Entry> entries;
    size_t rows = 0;
    for (const int64_t id : prompt.ids) {
        Entry entry{.origin = id == kNoToken ? Origin::Embedding : Origin::Prompt, .id = id};
        if (id == kNoToken && rows < prompt.digests.size()) entry.digest = prompt.digests[rows++];
        if (holds(prompt.padding, std::ssize(entries))) entry.origin = Origin::Padding;
        entries.push_back(entry);
    }
    return entries;
}

bool Entry::sameAs(const Entry& other) const {
    if (id != kNoToken || other.id != kNoToken) return id == other.id;
    if (digest != Digest{} && other.digest != Digest{}) return digest == other.digest;
    return segment && segment == other.segment && segmentRow == other.segmentRow;
}

std::string Entry::describe() const {
    return isRow() ? "embedding row " + std::to_string(segmentRow) : "a token";
}

std::optional<int64_t> History::realBefore(int64_t slot) const {
    int64_t found = slot - 1;
    if (knows(found) && at(found).isPadding()) {
        found = std::ranges::upper_bound(padding, found, {}, &Range::end)->begin - 1;
    }
    return found < 0 ? std::nullopt : std::optional(found);
}

void History::push(const Entry& entry) {
    if (entry.isPadding()) extend(padding, end());
    entries.push_back(entry);
}

void History::crop(int64_t length) {
    if (length == end()) return;
    if (!knows(length)) {
        *this = {.first = length};
        return;
    }
    entries.resize(length - first);
    padding = intersect(padding, Runs{{0, length}});
}

const RequestAttachment* findMedia(std::span<const RequestAttachment> attachments) {
    const auto found = std::ranges::find_if(
        attachments, [](const RequestAttachment& each) { return isMedia(each) && each.digest != Digest{}; });
    return found == attachments.end() ? nullptr : &*found;
}

Digest totalState(const StepRecord& step, int64_t row, std::vector<Digest> StateRecord::* moment) {
    std::uint64_t sum = 0;
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (shard.state && row < std::ssize((*shard.state).*moment))
                sum += static_cast<std::uint64_t>(((*shard.state).*moment)[row]);
        }
    }
    return Digest{sum};
}

/// A sequence that simply goes on takes its account along, since a copy would cost as much as the context.
Ledger::SequenceEntry Ledger::sourceOf(const SequenceRecord& sequence, bool mayTake) {
    const Key key(step_->model, sequence.parent.value_or(sequence.id));
    if (sequence.past == 0) return {};
    // A later part of a row can branch off an earlier one.
    for (size_t index = sequence.begin > 0 ? current_.size() : 0; index-- > 0;) {
        if (current_[index]->key == key && endOf(sequences_[index]) >= sequence.past)
            return {key, current_[index]->held};
    }
    const auto found = byKey_.find(key);
    if (found == byKey_.end() || found->second->held.end() < sequence.past) return {};
    return mayTake && !sequence.parent ? std::move(*found->second) : SequenceEntry(*found->second);
}

void Ledger::open(const SequenceRecord& sequence, SequenceEntry account) {
    account.key = {step_->model, sequence.id};
    FedSequence fed{sequence, std::ssize(sequences_)};
    if (account.lastStep) {
        fed.lastStep = account.lastStep.get();
        fed.before = &account.lastStep->sequences[account.lastIndex];
    }
    const Request* request = sequence.request ? findRequest(*sequence.request) : nullptr;
    fed.asked = request != nullptr && !request->inferred ? request : nullptr;
    const RequestAttachment* media = findMedia(fed.asked != nullptr ? fed.asked->attachments : step_->attachments);
    History& held = account.held;
    if (held.end() > sequence.past && !held.entries.empty()) fed.dropped = held.entries.back();
    // After a prefix hit it stands for its prompt, and the pool says whether the blocks hold that.
    if (step_->pool && sequence.past > 0 && held.entries.empty() && fed.asked != nullptr &&
        !fed.asked->prompts.empty()) {
        for (Entry entry : entriesOf(fed.asked->prompts[0])) {
            entry.position = held.end();
            entry.step = step_->step;
            entry.request = sequence.request;
            entry.encoding = encodings_[step_->model];
            if (held.end() < sequence.past) held.push(entry);
        }
    }
    held.crop(sequence.past);
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        Entry entry = entryOf(*step_, sequence.row, sequence.begin + offset);
        entry.followsChoice = offset == 0 && fed.lastStep != nullptr && fed.lastStep->choseAny();
        entry.serial = serial_++;
        entry.request = sequence.request;
        entry.encoding = encodings_[step_->model];
        entry.media = media != nullptr ? media->digest.value_or(Digest{}) : Digest{};
        held.push(entry);
    }
    current_.push_back(std::make_unique<SequenceEntry>(std::move(account)));
    fed.held = &current_.back()->held;
    sequences_.push_back(std::move(fed));
}

void Ledger::extendInput(const Segment& segment) {
    input_.resize(std::max(std::ssize(input_), segment.row + 1));
    for (int64_t index = 0; index < lengthOf(segment); ++index) {
        input_[segment.row].push_back(
            segment.kind == Segment::Kind::Embeddings
                ? Entry{.origin = Origin::Embedding, .segment = segmentCount_, .segmentRow = index}
                : Entry{.origin = Origin::Prompt, .id = segment.ids[index]});
    }
    ++segmentCount_;
}

void Ledger::begin(std::shared_ptr<const StepRecord> step, std::span<const Segment> inputSegments) {
    if (!step_ && step->step > 0) pool_.noteGap();
    step_ = std::move(step);
    current_.clear();
    sequences_.clear();
    if (step_->isStandIn) {
        // What it fed, chose and moved is not known, so nothing can be held against the steps before it.
        accounts_.clear();
        byKey_.clear();
        recent_.clear();
        input_.clear();
        weight_ = 0;
        hasLostInput_ = true;
        pool_.noteGap();
        return;
    }
    for (const Segment& segment : hasLostInput_ ? std::span<const Segment>() : inputSegments) extendInput(segment);
    for (const int64_t id : step_->pool ? std::span(step_->pool->ended) : std::span<const int64_t>()) {
        forget({step_->model, id});
        requests_.erase(id);
    }
    if (step_->fed == 0) return pool_.add(*step_, {});
    if (!step_->frequencies.empty()) encodings_[step_->model] = digestOf(step_->frequencies);
    std::map<int64_t, int64_t> heirs;
    for (const SequenceRecord& sequence : step_->sequences) ++heirs[sequence.parent.value_or(sequence.id)];
    for (const SequenceRecord& sequence : step_->sequences) open(sequence, sourceOf(sequence, heirs[sequence.id] == 1));
    pool_.add(*step_, sequences_);
}

void Ledger::close(const FedSequence& sequence, SequenceEntry& account) {
    const auto fed = std::span(account.held.entries).last(sequence.fed);
    addPredictions(step_->outcomeOf(sequence), sequence, fed);
    fed.back().state = totalState(*step_, sequence.row, &StateRecord::after);
    account.lastStep = step_;
    account.lastIndex = sequence.index;
    if (sequence.row >= std::ssize(input_)) return;
    std::vector<Entry>& input = input_[sequence.row];
    account.taken += std::ranges::count_if(fed, &Entry::isContent);
    // Whatever went wrong in this step, the next is judged by itself.
    account.taken = step_->choseAny() ? std::ssize(input) : std::min(account.taken, std::ssize(input));
    if (const int64_t chosen = step_->chosenFor(sequence); chosen != kNoToken)
        input.push_back({.origin = Origin::Generated, .id = chosen});
}

void Ledger::forget(Key key) {
    const auto old = byKey_.extract(key);
    if (!old) return;
    weight_ -= old.mapped()->weight;
    accounts_.erase(old.mapped());
}

void Ledger::keep(SequenceEntry account) {
    forget(account.key);
    // It also keeps its last step's record alive.
    constexpr int64_t kWeightOfLayer = 8;
    const int64_t fed = account.lastStep ? account.lastStep->sequences[account.lastIndex].fed : 0;
    account.weight = std::ssize(account.held.entries) + (std::ssize(step_->layers) + 1) * (kWeightOfLayer + fed / 4);
    weight_ += account.weight;
    accounts_.push_front(std::move(account));
    byKey_[accounts_.front().key] = accounts_.begin();
    // A server says which of its sequences have ended.
    while (!step_->pool && weight_ > kMostWeight && accounts_.size() > std::max(kFewestKept, sequences_.size()))
        forget(accounts_.back().key);
}

void Ledger::end() {
    for (const FedSequence& sequence : sequences_) {
        SequenceEntry& account = *current_[sequence.index];
        step_->failed ? account.held.crop(sequence.past) : close(sequence, account);
        keep(std::move(account));
    }
    if (step_->failed || step_->fed == 0) return;
    auto& recent = recent_[step_->model];
    recent = {step_, recent[0]};
}

const Request* Ledger::findRequest(int64_t id) const {
    const auto found = requests_.find(id);
    return found == requests_.end() ? nullptr : &found->second;
}

const StepRecord* Ledger::recent(size_t age) const {
    const auto found = recent_.find(step_->model);
    return found == recent_.end() ? nullptr : found->second.at(age).get();
}

std::span<const Entry> Ledger::input(int64_t row) const {
    return row < std::ssize(input_) ? std::span(input_[row]) : std::span<const Entry>();
}

}  // namespace genscope
