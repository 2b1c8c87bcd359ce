#include "core/sequences/pool.h"

#include <algorithm>
#include <utility>

#include "core/sequences/ledger.h"

namespace genscope {
namespace {

constexpr size_t kMostStates = size_t{1} << 16;

/// SplitMix64's finaliser. It never gives 0.
std::uint64_t mix(std::uint64_t before, std::uint64_t value) {
    std::uint64_t bits = (before * 0x9E3779B97F4A7C15U) + value + 1;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return (bits ^ bits >> 31) | 1;
}

std::uint64_t hashOf(const Entry& entry) {
    return entry.id == kNoToken ? mix(1, static_cast<std::uint64_t>(entry.digest)) : mix(0, entry.id);
}

std::uint64_t adapterOf(const Request* request) {
    if (request == nullptr) return 0;
    const auto found = std::ranges::find(request->attachments, "adapter", &RequestAttachment::kind);
    return found == request->attachments.end() ? 0 : static_cast<std::uint64_t>(found->digest.value_or(Digest{}));
}

/// From the oldest key that its first query sees to the last that it feeds.
std::optional<Range> positionsRead(const StepRecord& step, const PagedKeys& keys, const FedSequence& sequence) {
    const LayerRecord* layer = step.findLayer(keys.layers.front());
    if (layer == nullptr || !layer->mask || !fits(step.masks[*layer->mask], step)) return {};
    const Runs seen = slotsSeen(step.masks[*layer->mask], sequence.row, sequence.begin);
    return Range{seen.empty() ? sequence.past : std::min(seen.front().begin, sequence.past), endOf(sequence)};
}

}  // namespace

const Misread* Pool::find(Misread::Kind kind) const {
    const auto found = std::ranges::find(misreads_, kind, &Misread::kind);
    return found == misreads_.end() ? nullptr : &*found;
}

void Pool::note(const Misread& misread) {
    const auto first = std::ranges::find(misreads_, misread.kind, &Misread::kind);
    if (first == misreads_.end()) return misreads_.push_back(misread);
    // A hybrid's groups of layers share one memory, so only some of them may show whose a state was.
    const bool isSameState = misread.kind == Misread::Kind::State && first->sequence == misread.sequence;
    if (isSameState && first->found.prefix == 0 && misread.found.prefix != 0) *first = misread;
}

Provenance Pool::provenanceOf(const StepRecord& step, const FedSequence& sequence, int64_t position) const {
    const Reader& reader = readers_.at(sequence.id);
    if (!isKnown(sequence)) return {};
    const Entry& entry = sequence.held->at(position);
    return {reader.prefixes[position],    hashOf(entry), reader.adapter,      position,
            sequence.request.value_or(0), step.step,     entry.id == kNoToken};
}

bool Pool::isKnown(const FedSequence& sequence) const {
    return std::ssize(readers_.at(sequence.id).prefixes) == endOf(sequence);
}

void Pool::release(int64_t sequence) {
    const auto reader = readers_.extract(sequence);
    for (size_t group = 0; reader && group < reader.mapped().tables.size(); ++group) {
        const std::vector<int64_t>& table = reader.mapped().tables[group].blocks;
        for (int64_t place = 0; place < std::ssize(table); ++place)
            blocks_[group][table[place]].holders.erase({sequence, place});
    }
}

void Pool::touch(size_t group, const Block& block, std::optional<Holder> writer) {
    for (const Holder& holder : block.holders) {
        if (holder != writer)
            readers_.at(holder.first).tables[group].unchecked.emplace(holder.second, Misread::Kind::Overwritten);
    }
}

void Pool::extend(const FedSequence& sequence) {
    Reader& reader = readers_[sequence.id];
    reader.adapter = adapterOf(sequence.asked);
    reader.tables.resize(blocks_.size());
    reader.prefixes.resize(sequence.held->first > 0 ? 0 : std::min(std::ssize(reader.prefixes), sequence.past));
    for (int64_t position = std::ssize(reader.prefixes); sequence.held->knows(position); ++position) {
        const std::uint64_t before = position > 0 ? reader.prefixes.back() : reader.adapter;
        reader.prefixes.push_back(mix(before, hashOf(sequence.held->at(position))));
    }
}

void Pool::changeTables(size_t group, const PagedKeys& keys, std::span<const FedSequence> sequences) {
    for (const TableChange& change : keys.changes) {
        const FedSequence& sequence = sequences[change.sequence];
        Table& table = readers_.at(sequence.id).tables[group];
        if (change.first > std::ssize(table.blocks)) continue;  // the step that began it was not read
        table.blocks.resize(std::max(table.blocks.size(), change.first + change.blocks.size()), -1);
        for (int64_t place = change.first; const int64_t block : change.blocks) {
            blocks_[group][table.blocks[place]].holders.erase({sequence.id, place});
            blocks_[group][block].holders.insert({sequence.id, place});
            table.unchecked[place] = table.blocks[place] < 0 ? Misread::Kind::PrefixHit : Misread::Kind::Overwritten;
            table.blocks[place++] = block;
        }
    }
}

/// What was loaded is taken to be what the sequence asked for. Only a reference can tell if it is not.
void Pool::load(size_t group, const StepRecord& step, const FedSequence& sequence) {
    const PagedKeys& keys = step.pool->keys[group];
    const Table& table = readers_.at(sequence.id).tables[group];
    const std::set<int64_t> loaded(keys.loaded.begin(), keys.loaded.end());
    for (const auto& [place, kind] : std::map(table.unchecked)) {
        const int64_t first = place * keys.blockSize;
        if (kind != Misread::Kind::PrefixHit || first >= sequence.past || !loaded.contains(table.blocks[place]))
            continue;
        Block& block = blocks_[group][table.blocks[place]];
        block.slots.clear();
        for (int64_t position = first; position < std::min(first + keys.blockSize, sequence.past); ++position)
            block.slots.push_back(provenanceOf(step, sequence, position));
        touch(group, block, Holder{sequence.id, place});
    }
}

void Pool::write(size_t group, const StepRecord& step, const FedSequence& sequence) {
    const PagedKeys& keys = step.pool->keys[group];
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        const int64_t slot = keys.slots[sequence.begin + offset];
        if (slot < 0) continue;
        Block& block = blocks_[group][slot / keys.blockSize];
        const auto within = static_cast<size_t>(slot % keys.blockSize);
        block.slots.resize(std::max(block.slots.size(), within + 1));
        block.slots[within] = provenanceOf(step, sequence, sequence.past + offset);
        touch(group, block, Holder{sequence.id, (sequence.past + offset) / keys.blockSize});
    }
}

void Pool::read(size_t group, const StepRecord& step, const FedSequence& sequence) {
    const PagedKeys& keys = step.pool->keys[group];
    Reader& reader = readers_.at(sequence.id);
    Table& table = reader.tables[group];
    const auto seen = positionsRead(step, keys, sequence);
    hasUnseenKeys_ = hasUnseenKeys_ || !seen;
    if (!seen || !isKnown(sequence)) return table.unchecked.clear();
    const auto check = [&](Range positions, Misread::Kind kind) {
        for (int64_t position = positions.begin; position < positions.end; ++position) {
            const int64_t place = position / keys.blockSize;
            const int64_t block = place < std::ssize(table.blocks) ? table.blocks[place] : -1;
            const std::vector<Provenance>& slots = blocks_[group][block].slots;
            const int64_t within = position % keys.blockSize;
            const Provenance found = within < std::ssize(slots) ? slots[within] : Provenance();
            if (found.prefix == reader.prefixes[position]) continue;
            // Keys can also be loaded from another machine, or from before the trace.
            const bool mayBeOlder = kind == Misread::Kind::PrefixHit || (hasGap_ && kind != Misread::Kind::NotStored);
            if (block < 0 || (found.prefix == 0 && mayBeOlder)) {
                hasUnseenKeys_ = true;
                return;
            }
            return note(
                {kind, sequence.index, keys.layers.front(), block, provenanceOf(step, sequence, position), found});
        }
    };
    for (const auto& [place, kind] : std::exchange(table.unchecked, {})) {
        check({std::max(place * keys.blockSize, seen->begin), std::min((place + 1) * keys.blockSize, sequence.past)},
              kind);
    }
    check({sequence.past, endOf(sequence)}, Misread::Kind::NotStored);
}

void Pool::followState(const PagedStates& states, const StepRecord& step, const FedSequence& sequence) {
    if (!isKnown(sequence)) return;
    const Digest before = states.before[sequence.index];
    const Provenance due = sequence.past > 0 ? provenanceOf(step, sequence, sequence.past - 1) : Provenance();
    const auto [first, last] = states_.equal_range(before);
    const auto isDue = [&](const auto& held) { return held.second.prefix == due.prefix; };
    if (sequence.past == 0 ? before == Digest{} : std::any_of(first, last, isDue)) return;
    if (first == last && before != Digest{} && sequence.past > 0 && !sequence.goesOn()) {
        hasUnseenState_ = true;
        return;
    }
    const auto latest = std::max_element(first, last, [](auto& a, auto& b) { return a.second.step < b.second.step; });
    note({Misread::Kind::State, sequence.index, states.layers.front(), states.slots[sequence.index], due,
          latest == last ? Provenance{.last = static_cast<std::uint64_t>(before)} : latest->second});
}

void Pool::noteGap() {
    *this = {};
    hasGap_ = true;
}

void Pool::add(const StepRecord& step, std::span<const FedSequence> sequences) {
    misreads_.clear();
    hasUnseenKeys_ = hasUnseenState_ = false;
    if (!step.pool) return;
    const PoolRecord& pool = *step.pool;
    blocks_.resize(std::max(blocks_.size(), pool.keys.size()));
    for (const int64_t sequence : pool.released) release(sequence);
    if (sequences.empty()) return;
    for (const FedSequence& sequence : sequences) extend(sequence);
    hasUnseenKeys_ = hasUnseenState_ = !std::ranges::all_of(sequences, [&](auto& each) { return isKnown(each); });
    hasGap_ = hasGap_ || hasUnseenKeys_;
    for (size_t group = 0; group < pool.keys.size(); ++group) {
        for (const BlockCopy& copy : pool.keys[group].copies) {
            const std::vector<Provenance> slots =
                copy.source ? blocks_[group][*copy.source].slots : std::vector<Provenance>();
            Block& block = blocks_[group][copy.to];
            block.slots = slots;
            touch(group, block);
        }
        changeTables(group, pool.keys[group], sequences);
        for (const FedSequence& sequence : pool.keys[group].loaded.empty() ? sequences.first(0) : sequences)
            load(group, step, sequence);
        // One sequence may read what another writes in the same step.
        for (const FedSequence& sequence : sequences) write(group, step, sequence);
        for (const FedSequence& sequence : sequences) read(group, step, sequence);
    }
    for (const PagedStates& states : pool.states) {
        for (const FedSequence& sequence : sequences) followState(states, step, sequence);
    }
    for (const PagedStates& states : step.failed ? std::vector<PagedStates>() : pool.states) {
        for (const FedSequence& sequence : sequences) {
            if (!isKnown(sequence)) continue;
            const auto made =
                states_.emplace(states.after[sequence.index], provenanceOf(step, sequence, endOf(sequence) - 1));
            statesByAge_.emplace_back(made->first, made->second.prefix);
        }
    }
    for (; statesByAge_.size() > kMostStates; statesByAge_.pop_front()) {
        const auto [first, last] = states_.equal_range(statesByAge_.front().first);
        states_.erase(
            std::find_if(first, last, [&](auto& held) { return held.second.prefix == statesByAge_.front().second; }));
    }
}

}  // namespace genscope
