#pragma once

#include <map>
#include <unordered_map>

#include "core/sequences/ledger.h"
#include "core/trace/reader.h"

namespace genscope {

/// Every sequence that a trace computes, whatever its steps, padding and caches. Sequences that begin alike share
/// nodes, so beams, drafts and repeated prompts branch off one another.
class SequenceTree {
public:
    static constexpr int64_t kNone = -1;

    struct Node {
        int64_t parent = kNone;
        int64_t position = 0;
        int64_t id = kNoToken;
        int64_t segment = kNone;
        int64_t segmentRow = 0;
        std::uint64_t hash = 0;     // of all the content up to here, the same in every trace
        std::uint64_t idsHash = 0;  // the same, where all embedding rows count as equal
    };

    /// With `takesAll`, it also holds the positions that a pass over the tokens could not rebuild, such as an image's,
    /// and different models share their nodes.
    explicit SequenceTree(const TraceReader& trace, bool takesAll = false);

    /// Steps must come in order. Gives the node of each [row, index]: `kNone` for padding, and where the trace does not
    /// hold all that came before. Where it holds what the loop should have fed, that is what the nodes stand for.
    std::vector<int64_t> add(const std::shared_ptr<const StepRecord>& step);

    const std::vector<Node>& nodes() const { return nodes_; }
    /// Nothing unless the node is an embedding row.
    std::span<const float> embeddingOf(const Node& node) const;
    /// The nodes from a sequence's start to this one.
    std::vector<int64_t> pathTo(int64_t node) const;
    /// What to feed to compute them again.
    std::vector<Segment> segmentsOf(std::span<const int64_t> path) const;

private:
    int64_t childOf(int64_t parent, const Entry& entry, int64_t model);
    void placeIntended(const StepRecord& step, const FedSequence& fedSequence, std::span<int64_t> places);
    /// The node of the last of the positions that a request asked for, and that no step of its own fed.
    int64_t placePrefixHit(const History& held, int64_t last, int64_t model);
    void placeAsFed(const StepRecord& step, const FedSequence& sequence, std::span<int64_t> places);
    std::optional<int64_t> parentMeant(const StepRecord& step, int64_t row, const Entry& entry, int64_t byCache) const;

    const TraceReader& trace_;
    bool takesAll_;
    std::vector<PlacedSegment> segments_;
    size_t segmentsAdded_ = 0;
    Ledger ledger_;
    std::vector<Node> nodes_;
    std::unordered_map<std::uint64_t, int64_t> byHash_;
    std::vector<int64_t> bySerial_;
    std::map<std::pair<int64_t, int64_t>, int64_t> lastFed_;  // by model and row
    std::unordered_map<Digest, Entry> rowsFed_;               // by a server
    std::vector<std::vector<int64_t>> intended_;              // by row and position
};

}  // namespace genscope
