#pragma once

#include <deque>
#include <set>
#include <span>
#include <unordered_map>

#include "core/trace/records.h"

namespace genscope {

struct FedSequence;

/// What a key or a state was computed from.
struct Provenance {
    std::uint64_t prefix = 0;  // a hash of the adapter and of all the positions up to its own; 0 if nothing is there
    std::uint64_t last = 0;    // a hash of that one position
    std::uint64_t adapter = 0;
    int64_t position = 0;
    int64_t request = 0;
    int64_t step = 0;
    bool isRow = false;
};

/// A sequence has read something that was not computed from its own positions.
struct Misread {
    enum class Kind : std::uint8_t {
        PrefixHit,    // in a block that it was just given, as the start of its prompt
        Overwritten,  // in a block that held its own keys before
        NotStored,    // where the key that it has just fed should be
        State,
    };

    Kind kind;
    int64_t sequence = 0;  // an index into StepRecord::sequences
    int64_t layer = 0;
    int64_t place = 0;  // a block, or a state's slot
    Provenance due, found;
};

/// The part of the ledger that follows a paged cache: each slot and each state remembers the prefix that wrote it, and
/// each read is held against the reader's own. It grows with the pool and the live sequences, and not with the steps.
class Pool {
public:
    void add(const StepRecord& step, std::span<const FedSequence> sequences);
    /// Steps are missing before the next one.
    void noteGap();

    /// Of the last step: the first of each kind.
    const Misread* find(Misread::Kind kind) const;
    /// Whether that step read keys, or a state, that no recorded step wrote.
    bool hasUnseenKeys() const { return hasUnseenKeys_; }
    bool hasUnseenState() const { return hasUnseenState_; }

private:
    using Holder = std::pair<int64_t, int64_t>;  // a sequence, and the place of the block in its table

    struct Block {
        std::vector<Provenance> slots;
        std::set<Holder> holders;
    };
    struct Table {
        std::vector<int64_t> blocks;
        std::map<int64_t, Misread::Kind> unchecked;  // the places that have changed since it read them, and how
    };
    struct Reader {
        std::uint64_t adapter = 0;
        std::vector<std::uint64_t> prefixes;  // for each position
        std::vector<Table> tables;            // for each group of layers
    };

    /// Whether the trace holds all of its positions. If not, what it writes counts as written unseen.
    bool isKnown(const FedSequence& sequence) const;
    void release(int64_t sequence);
    void touch(size_t group, const Block& block, std::optional<Holder> writer = {});
    void extend(const FedSequence& sequence);
    void changeTables(size_t group, const PagedKeys& keys, std::span<const FedSequence> sequences);
    void load(size_t group, const StepRecord& step, const FedSequence& sequence);
    void write(size_t group, const StepRecord& step, const FedSequence& sequence);
    void read(size_t group, const StepRecord& step, const FedSequence& sequence);
    void followState(const PagedStates& states, const StepRecord& step, const FedSequence& sequence);
    Provenance provenanceOf(const StepRecord& step, const FedSequence& sequence, int64_t position) const;
    void note(const Misread& misread);

    std::vector<std::unordered_map<int64_t, Block>> blocks_;  // for each group
    std::unordered_map<int64_t, Reader> readers_;
    std::unordered_multimap<Digest, Provenance> states_;  // by content, since a server copies them unannounced
    std::deque<std::pair<Digest, std::uint64_t>> statesByAge_;
    std::vector<Misread> misreads_;
    bool hasGap_ = false;
    bool hasUnseenKeys_ = false;
    bool hasUnseenState_ = false;
};

}  // namespace genscope
