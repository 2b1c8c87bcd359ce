#include "core/check/ledger.h"

#include <algorithm>

namespace genscope {
namespace {

constexpr size_t kCachesFollowed = 16;

/// An image's patches have a position on each axis, and no one number stands for them.
std::optional<int64_t> plainPosition(const StepRecord& step, int64_t row, int64_t index) {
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
    if (const FedEmbedding* embedding = step.findEmbedding(row, index)) {
        entry.digest = embedding->digest;
        entry.segment = embedding->segment;
        entry.segmentRow = embedding->segmentRow.value_or(index);
    }
    return entry;
}

bool countsUp(const HeldRow& row, int64_t from) {
    for (int64_t slot = std::max(from, row.first) + 1; slot < row.end(); ++slot) {
        const auto& before = row.at(slot - 1).position;
        if (before && !row.at(slot - 1).isPadding() && row.at(slot).position != *before + 1) return false;
    }
    return true;
}

}  // namespace

bool Entry::sameAs(const Entry& other) const {
    if (id != kNoToken || other.id != kNoToken) return id == other.id;
    if (digest != Digest{} && other.digest != Digest{}) return digest == other.digest;
    return segment && segment == other.segment && segmentRow == other.segmentRow;
}

std::string Entry::describe() const {
    return origin == Origin::Embedding && id == kNoToken ? "embedding row " + std::to_string(segmentRow) : "a token";
}

std::optional<int64_t> HeldRow::realBefore(int64_t slot) const {
    int64_t found = slot - 1;
    if (knows(found) && at(found).isPadding()) {
        found = std::ranges::upper_bound(padding, found, {}, &Range::end)->begin - 1;
    }
    return found < 0 ? std::nullopt : std::optional(found);
}

void HeldRow::push(const Entry& entry) {
    if (entry.isPadding()) extend(padding, end());
    entries.push_back(entry);
}

void HeldRow::crop(int64_t length) {
    if (length == end()) return;
    if (!knows(length)) {
        *this = {.first = length};
        return;
    }
    entries.resize(length - first);
    padding = intersect(padding, Runs{{0, length}});
}

void Ledger::openAccount() {
    const std::pair key(step_->model, step_->cache);
    const auto known = std::ranges::find(accounts_, key, &Account::modelAndCache);
    if (known != accounts_.end()) {
        accounts_.splice(accounts_.begin(), accounts_, known);
    } else {
        accounts_.push_front({key});
        if (accounts_.size() > kCachesFollowed) accounts_.pop_back();
    }
    current_ = &accounts_.front();
    const StepRecord* last = previous();
    if (!step_->cache || step_->past == 0 || (last != nullptr && step_->past > last->past + last->fed)) {
        *current_ = {key};
    }
}

void Ledger::alignRows() {
    std::vector<HeldRow>& rows = current_->rows;
    bool moved = step_->rows != std::ssize(rows);
    for (int64_t row = 0; row < step_->rows; ++row) moved = moved || step_->parentOf(row) != row;
    if (moved) {
        std::vector<HeldRow> taken(step_->rows);
        for (int64_t row = 0; row < step_->rows; ++row) {
            if (step_->parentOf(row) < std::ssize(rows)) taken[row] = rows[step_->parentOf(row)];
        }
        rows = std::move(taken);
    }
    for (HeldRow& row : rows) {
        // What is kept of a speculation tree is gathered from all over it, so its slots are no longer known.
        if (row.end() > step_->past && previous() != nullptr && !countsUp(row, previous()->past)) row = {};
        row.crop(step_->past);
    }
}

void Ledger::extendSequence(const Segment& segment) {
    sequence_.resize(std::max(std::ssize(sequence_), segment.row + 1));
    for (int64_t index = 0; index < segment.length(); ++index) {
        sequence_[segment.row].push_back(
            segment.kind == Segment::Kind::Embeddings
                ? Entry{.origin = Origin::Embedding, .segment = segmentCount_, .segmentRow = index}
                : Entry{.origin = Origin::Prompt, .id = segment.ids[index]});
    }
    ++segmentCount_;
}

void Ledger::begin(std::shared_ptr<const StepRecord> step, std::span<const Segment> sequenceSegments) {
    step_ = std::move(step);
    for (const Segment& segment : sequenceSegments) extendSequence(segment);
    openAccount();
    alignRows();
    const bool choiceDue = previous() != nullptr && previous()->choseAny();
    for (int64_t row = 0; row < step_->rows; ++row) {
        for (int64_t index = 0; index < step_->fed; ++index) {
            Entry entry = entryOf(*step_, row, index);
            entry.followsChoice = choiceDue && index == 0;
            entry.serial = serial_++;
            current_->rows[row].push(entry);
        }
    }
}

void Ledger::end() {
    if (step_->failed) {
        for (HeldRow& row : current_->rows) row.crop(step_->past);
        return;
    }
    current_->taken.resize(sequence_.size());
    for (int64_t row = 0; row < std::min(step_->rows, std::ssize(sequence_)); ++row) {
        const auto fed = std::span(current_->rows[row].entries).last(step_->fed);
        current_->taken[row] += std::ranges::count_if(fed, &Entry::isContent);
        // Whatever went wrong in this step, the next is judged by itself.
        const int64_t length = std::ssize(sequence_[row]);
        current_->taken[row] = step_->choseAny() ? length : std::min(current_->taken[row], length);
        if (step_->chosen[row] != kNoToken) {
            sequence_[row].push_back({.origin = Origin::Generated, .id = step_->chosen[row]});
        }
    }
    current_->last = step_;
    auto& recent = recent_[step_->model];
    recent = {step_, recent[0]};
}

const StepRecord* Ledger::recent(size_t age) const {
    const auto found = recent_.find(step_->model);
    return found == recent_.end() ? nullptr : found->second.at(age).get();
}

std::span<const Entry> Ledger::sequence(int64_t row) const {
    return row < std::ssize(sequence_) ? std::span(sequence_[row]) : std::span<const Entry>();
}

}  // namespace genscope
