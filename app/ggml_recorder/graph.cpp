#include "app/ggml_recorder/graph.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

namespace genscope::ggml {
namespace {

constexpr int64_t kMostLayers = 4096;

/// 3 for blk.3.attn_q.weight
std::optional<int64_t> layerOfWeight(const Tensor& tensor) {
    const std::string_view name = tensor.name();
    int64_t layer = -1;
    if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), layer);
    return Range{0, kMostLayers}.contains(layer) ? std::optional(layer) : std::nullopt;
}

bool isStored(const Tensor& tensor) {
    return tensor.root().isLeaf() && !tensor.root().isInput();
}

/// The first tensor along the first sources that passes the test. Null if a leaf comes first.
template <typename Test>
const Tensor* behind(const Tensor* tensor, Test test) {
    while (tensor != nullptr && !test(*tensor)) tensor = tensor->sources[0];
    return tensor;
}

class GraphReader {
public:
    explicit GraphReader(std::span<Tensor* const> nodes) : nodes_(nodes) {}

    std::optional<Graph> read() && {
        const bool maySkip = (nodes_.back()->flags & Tensor::kComputed) != 0;
        for (const Tensor* node : nodes_) {
            if (maySkip && (node->flags & Tensor::kComputed) == 0) continue;
            for (const Tensor* source : node->sources) {
                if (source != nullptr && source->isLeaf()) readLeaf(*source, *node);
            }
            readNode(*node);
            graph_.nodes.push_back(node);
            graph_.sources.push_back(node->sources);
        }
        if (graph_.tokens != nullptr) graph_.embeddings = nullptr;
        const bool isFed = graph_.tokens != nullptr || graph_.embeddings != nullptr;
        if (!isFed || graph_.layers.empty() || (graph_.groups.empty() && graph_.states.empty())) return std::nullopt;
        for (const StateCache& state : graph_.states) layerAt(state.layer).isRecurrent = true;
        readStream();
        return std::move(graph_);
    }

private:
    struct Sum {
        int64_t layer;
        size_t index;
    };

    GraphLayer& layerAt(int64_t layer) {
        graph_.layers.resize(std::max<size_t>(graph_.layers.size(), layer + 1));
        return graph_.layers[layer];
    }

    void readLeaf(const Tensor& leaf, const Tensor& reader) {
        if (leaf.isInput()) {
            if (leaf.name() == "inp_embd") graph_.embeddings = &leaf;
        } else if (leaf.name().find(".lora_") != std::string::npos ||
                   (leaf.name().starts_with("leaf_") && reader.op() == "ADD")) {
            graph_.adapters += std::hash<const void*>()(leaf.data) * 31;
        } else if (const auto layer = layerOfWeight(leaf)) {
            layer_ = *layer;
            layerAt(layer_).weights.push_back(&leaf);
            if (leaf.name().find(".ffn_") != std::string::npos) lastFeedForward_[layer_] = graph_.nodes.size();
        } else if (leaf.name().ends_with(".weight") && std::ranges::count(graph_.outerWeights, &leaf) == 0) {
            graph_.outerWeights.push_back(&leaf);
        }
    }

    void readNode(const Tensor& node) {
        const std::string_view op = node.op();
        const auto& sources = node.sources;
        if (op == "GET_ROWS") readLookup(node);
        if (op == "ROPE" && sources[1]->root().isInput()) {
            graph_.positions = sources[1];
            rotation_ = &node;
        }
        if (op == "MUL_MAT_ID" && layer_ >= 0) layerAt(layer_).hasExperts = true;
        if (op == "SSM_SCAN" && isCache(sources[0]->root())) stateOf(sources[0]->root()).sources = sources[6];
        if (op == "FLASH_ATTN_EXT") readAttention(sources[1], sources[3]);
        graph_.hasFusedAttention |= op == "FLASH_ATTN_EXT";
        if (op == "SOFT_MAX") {
            const Tensor* scores = behind(&node, [](const Tensor& each) { return each.op() == "MUL_MAT"; });
            if (scores != nullptr) readAttention(scores->sources[0], sources[1]);
        }
        if (node.viewed != nullptr && isCache(*node.viewed) && node.count() > 0) readWrite(node, op);
        if (op == "SCALE" && sources[0]->op() == "MUL_MAT" && sources[0]->sources[0]->name().ends_with(".lora_b"))
            graph_.adapters += node.parameters[0];
        if (op == "ADD" || op == "MUL" || op == "SCALE") sums_[&node] = {layer_, graph_.nodes.size()};
        if (node.name() == "result_output") graph_.logits = &node;
        if (node.name() == "result_norm") finalNorm_ = &node;
    }

    void readLookup(const Tensor& node) {
        const Tensor& table = node.sources[0]->root();
        const Tensor* rows = node.sources[1];
        if (!rows->root().isInput()) return;
        if (table.name() == "token_embd.weight") {
            graph_.table = &table;
            graph_.tokens = rows;
        } else if (table.name() == "position_embd.weight") {
            graph_.positions = rows;
            graph_.hasLearnedPositions = true;
        } else if (isCache(table)) {
            // A later lookup only moves the states of sequences that the step does not feed.
            if (rows->viewOffset == 0 && rows->count() > 0) stateOf(table).sources = rows;
        } else if (!isStored(table) && layer_ >= 0) {
            graph_.outputs = rows;
        }
    }

    StateCache& stateOf(const Tensor& cache) {
        const auto known = std::ranges::find(graph_.states, &cache, &StateCache::cache);
        if (known != graph_.states.end()) return *known;
        const std::string_view name = cache.name();
        StateCache state{.cache = &cache};
        // A state may be read before its layer's first weight.
        std::from_chars(name.data() + name.rfind('l') + 1, name.data() + name.size(), state.layer);
        state.layer = std::clamp<int64_t>(state.layer, 0, kMostLayers);
        return graph_.states.emplace_back(state);
    }

    void readWrite(const Tensor& node, std::string_view op) {
        const Tensor& cache = *node.viewed;
        if (op == "RESHAPE" && node.sources[0] == &cache && node.sizes[0] > 1) rowBytes_[&cache] = node.strides[1];
        if (op == "SET_ROWS" || op == "CPY") writes_[&cache] = &node;
        if (op == "SCALE") stateOf(cache).clearedRow = node.viewOffset / node.bytes();
        const auto state = std::ranges::find(graph_.states, &cache, &StateCache::cache);
        if (op == "CPY" && state != graph_.states.end() && rowBytes_.contains(&cache)) {
            state->rowBytes = static_cast<int64_t>(rowBytes_[&cache]);
            state->firstTarget = static_cast<int64_t>(node.viewOffset) / state->rowBytes;
        }
        if (cache.name().starts_with("cache_v")) graph_.values = &cache;
    }

    void readAttention(const Tensor* keys, const Tensor* mask) {
        mask = behind(mask, [](const Tensor& each) { return each.isLeaf(); });
        if (mask == nullptr || !mask->isInput() || !isCache(keys->root()) || layer_ < 0) return;
        auto group = std::ranges::find(graph_.groups, mask, &KeyGroup::mask);
        if (group == graph_.groups.end()) group = graph_.groups.insert(group, {.mask = mask});
        group->layers.push_back(layer_);
        layerAt(layer_).group = group - graph_.groups.begin();
        group->keys = keys;
        if (const Tensor* own = std::exchange(rotation_, nullptr)) group->rotation = own;
        const auto write = writes_.find(&keys->root());
        if (write == writes_.end()) return;
        if (write->second->op() == "CPY") {
            group->offset = write->second->viewOffset;
        } else {
            group->cells = write->second->sources[1];
        }
    }

    /// The stream before this node of it. Of a sum's two operands, that is the one which reaches further back.
    const Tensor* before(const Tensor* node) {
        const Tensor* first = node->sources[0];
        const Tensor* second = node->sources[1];
        if (node->isView() || node->op() == "SCALE" || (node->op() == "GET_ROWS" && !isStored(*first))) return first;
        if (!sums_.contains(node)) return nullptr;
        if (isStored(*second)) return first;
        if (node->op() != "ADD") return nullptr;
        return lengthOf(first) >= lengthOf(second) ? first : second;
    }

    /// How far back its chain of sums goes. One that reaches the model's input is longer than any other.
    int64_t lengthOf(const Tensor* node) {
        if (const auto known = lengths_.find(node); known != lengths_.end()) return known->second;
        const Tensor* earlier = before(node);
        const bool isStart = node->isInput() || (node->op() == "GET_ROWS" && node->sources[0] == graph_.table);
        return lengths_[node] = earlier != nullptr ? lengthOf(earlier) + 1 : isStart ? 16 * kMostLayers : 0;
    }

    /// A model's own code has its last norm or scale outside the part, so that is where the two can be compared.
    const Tensor* rawPartOf(const Tensor* sum) {
        const Tensor* added = behind(sum->sources[sum->sources[0] == before(sum) ? 1 : 0],
                                     [](const Tensor& each) { return each.op() != "GET_ROWS"; });
        const Tensor* raw = behind(added, [](const Tensor& each) {
            return each.op() != "SCALE" && !each.op().ends_with("NORM") &&
                   (each.op() != "MUL" || !isStored(*each.sources[1]));
        });
        return raw != added ? raw : nullptr;
    }

    void readStream() {
        const Tensor* norm = behind(finalNorm_, [](const Tensor& each) { return each.op().ends_with("NORM"); });
        if (norm == nullptr || lengthOf(norm->sources[0]) < 16 * kMostLayers) return;
        std::vector<std::vector<const Tensor*>> steps(graph_.layers.size());  // of each layer, the last first
        for (const Tensor* node = norm->sources[0]; node != nullptr; node = before(node)) {
            const auto sum = sums_.find(node);
            const bool isInLayer = sum != sums_.end() && sum->second.layer >= 0;
            if (isInLayer) steps[sum->second.layer].push_back(node);
            if (!isInLayer && !steps[0].empty() && !node->isView() && graph_.stream == nullptr) graph_.stream = node;
        }
        for (int64_t layer = 0; layer < std::ssize(steps); ++layer) {
            const std::vector<const Tensor*>& own = steps[layer];
            graph_.layers[layer].output = own.empty() ? nullptr : own[0];
            const auto isBranchSum = [](const Tensor* each) {
                return each->op() == "ADD" && !isStored(*each->sources[1]);
            };
            if (own.size() == 2 && std::ranges::all_of(own, isBranchSum) &&
                lastFeedForward_[layer] > sums_[own[1]].index) {
                graph_.layers[layer].middle = own[1];
                graph_.layers[layer].rawParts = {rawPartOf(own[1]), rawPartOf(own[0])};
            }
        }
    }

    std::span<Tensor* const> nodes_;
    Graph graph_;
    int64_t layer_ = -1;  // of the latest weight
    const Tensor* rotation_ = nullptr;
    const Tensor* finalNorm_ = nullptr;
    std::unordered_map<const Tensor*, Sum> sums_;
    std::unordered_map<const Tensor*, int64_t> lengths_;
    std::unordered_map<const Tensor*, const Tensor*> writes_;  // by cache
    std::unordered_map<const Tensor*, size_t> rowBytes_;       // likewise
    std::unordered_map<int64_t, size_t> lastFeedForward_;      // by layer
};

}  // namespace

bool isCache(const Tensor& tensor) {
    return tensor.isLeaf() && tensor.name().starts_with("cache_");
}

size_t Graph::fullGroup() const {
    size_t full = 0;
    for (size_t group = 0; group < groups.size(); ++group) {
        if (groups[group].layers.size() <= groups[full].layers.size()) full = group;
    }
    return full;
}

std::optional<Graph> Graph::read(void* graph) {
    const std::span<Tensor* const> all(functions().nodes(graph), functions().nodeCount(graph));
    return all.empty() ? std::nullopt : GraphReader(all).read();
}

}  // namespace genscope::ggml
