#pragma once

#include <map>
#include <unordered_map>

#include "app/ggml_recorder/graph.h"
#include "core/trace/records.h"

namespace genscope::ggml {

/// A step's inputs, which must be read before the graph runs, since it uses their memory again.
struct Fed {
    struct Keys {
        std::vector<int64_t> written;  // each token's cell
        std::vector<Runs> seen;        // the cells that each sees
    };

    std::vector<int64_t> ids;        // `kNoToken` for an embedding row
    std::vector<Digest> rows;        // of those
    std::vector<int64_t> positions;  // empty if the graph has none
    std::vector<int64_t> outputs;    // the tokens that get logits, in the order of those
    std::vector<Keys> groups;

    static Fed read(const Graph& graph);
    int64_t size() const { return std::ssize(ids); }
};

/// Finds the sequences and requests of one context. llama.cpp's own numbers for them never reach the graph, so a token
/// continues the latest one that it sees, or else the one that left the state which it reads.
class Sequences {
public:
    /// The tokens of one sequence in a step.
    struct Run {
        std::vector<int64_t> tokens;  // indices into `Fed`
        SequenceRecord record;
    };

    struct Step {
        std::vector<Run> runs;
        std::string origins;            // in the order of the runs, as all else here is
        std::vector<MaskRecord> masks;  // for each group, without their kinds
        PoolRecord pool;
        std::vector<Request> requests;  // that are new, or whose prompts have grown
    };

    /// Before the graph runs.
    Step begin(const Graph& graph, const Fed& fed, int64_t number);
    /// After it has.
    void end(const Graph& graph, const Fed& fed, Step& step);

private:
    static constexpr int64_t kNone = -1;
    static constexpr int64_t kBeingWritten = -2;

    /// A token that was fed.
    struct Node {
        int64_t parent = kNone;
        int64_t slot = 0;
        int64_t position = 0;
        int64_t id = kNoToken;
        Digest row{};
        std::uint64_t prefix = 0;  // the same for the same tokens from the start
        int64_t step = 0;
        int64_t request = kNone;
    };

    struct Cell {
        int64_t node = kNone;
        size_t digest = 0;
        bool isLoaded = false;  // no step wrote it here, and no table has said so yet
    };

    /// A request that may still go on.
    struct Lane {
        Request request;
        int64_t first = 0;          // the slot of `path[0]`; above 0 if its past is not known
        std::vector<int64_t> path;  // nodes
        bool hasPredicted = false;
        bool wasDrafting = false;
        int64_t lastStep = kNone;
        int64_t lastPlace = kNone;  // the cell or the state's row that its last token went to
    };

    Cell& cellAt(size_t group, int64_t cell);
    /// Looks at what the cells really hold, since a server moves, rotates and restores them outside any step.
    void verify(const Graph& graph, const Fed& fed, int64_t token);
    bool continuesPlainly(const Graph& graph, const Fed& fed, int64_t token, int64_t parent);
    /// `hasUnknown` says whether it sees a cell that no recorded step wrote.
    int64_t latestSeen(const Fed& fed, int64_t token, bool& hasUnknown);
    Node nodeFor(const Graph& graph, const Fed& fed, int64_t token);
    bool isOn(const Lane& lane, int64_t node) const;
    Lane* laneToContinue(const Fed& fed, const Run& run, bool isDrafting);
    Lane& newLane(const Graph& graph, int64_t head);
    void place(const Graph& graph, const Fed& fed, Run& run, Step& step);
    void addTable(const Fed& fed, size_t group, const Run& run, bool isNew, Step& step);
    void addMask(const Fed& fed, size_t group, const Run& run, Step& step);
    void endLanes(Step& step);

    std::vector<Node> nodes_;
    std::vector<std::vector<Cell>> cells_;           // by group
    std::unordered_map<size_t, int64_t> byContent_;  // nodes, by the digests of their keys and of the states they left
    std::map<int64_t, Lane> lanes_;                  // by request
    int64_t requests_ = 0;
    // These are of the step in hand.
    int64_t step_ = 0;
    int64_t firstNode_ = 0;
    size_t widest_ = 0;  // the group that sees most
    std::vector<Digest> statesBefore_;
};

}  // namespace genscope::ggml
