#pragma once

#include <optional>

#include "app/ggml_recorder/ggml.h"

namespace genscope::ggml {

/// The attention layers that take one mask, and so share their cells.
struct KeyGroup {
    std::vector<int64_t> layers;
    const Tensor* mask = nullptr;   // [streams, 1, queries, cells]
    const Tensor* keys = nullptr;   // the view that its last layer reads: [streams, heads, cells, channels]
    const Tensor* cells = nullptr;  // an input with the cell of each token
    std::optional<int64_t> offset;  // or else the byte from which the tokens are written, in a row
    const Tensor* rotation = nullptr;
};

/// One of a recurrent layer's caches, which has a row for each sequence.
struct StateCache {
    int64_t layer = 0;
    const Tensor* cache = nullptr;
    const Tensor* sources = nullptr;  // the row that each sequence starts from
    int64_t rowBytes = 0;
    int64_t firstTarget = 0;            // the sequences end in the rows from this one on
    std::optional<int64_t> clearedRow;  // before any is read
};

struct GraphLayer {
    const Tensor* output = nullptr;
    const Tensor* middle = nullptr;  // the stream between its two parts, if one follows the other
    // What each part gives, where that is normalised or scaled before it is added to the stream.
    std::array<const Tensor*, 2> rawParts{};
    std::vector<const Tensor*> weights;
    std::optional<size_t> group;
    bool isRecurrent = false;
    bool hasExperts = false;
};

/// What a language model's graph does, read from its structure, since the names of its nodes repeat and drift.
struct Graph {
    std::vector<const Tensor*> nodes;
    std::vector<decltype(Tensor::sources)> sources;  // of each, before the scheduler puts its copies in their place
    const Tensor* table = nullptr;                   // of the tokens' embeddings
    const Tensor* tokens = nullptr;
    const Tensor* embeddings = nullptr;  // that are fed in their place
    const Tensor* positions = nullptr;   // one axis after another
    bool hasLearnedPositions = false;
    const Tensor* outputs = nullptr;  // the tokens that get logits, unless all do
    const Tensor* logits = nullptr;
    const Tensor* stream = nullptr;  // as it enters the first layer
    std::vector<GraphLayer> layers;
    std::vector<KeyGroup> groups;
    std::vector<StateCache> states;
    std::vector<const Tensor*> outerWeights;
    std::uint64_t adapters = 0;  // a digest of the LoRAs and control vectors that it applies
    bool hasFusedAttention = false;
    const Tensor* values = nullptr;  // a cache of them

    /// Nothing unless it is that of a decoder with a cache. The scheduler must not have split it yet.
    static std::optional<Graph> read(void* graph);

    int64_t tokenCount() const { return tokens != nullptr ? tokens->count() : embeddings->sizes[1]; }
    /// The one whose layers see all of the past. Where some layers have a window, they are the more, or come first.
    size_t fullGroup() const;
    /// It tells one context from another.
    const Tensor* firstCache() const { return groups.empty() ? states.front().cache : &groups.front().keys->root(); }
};

bool isCache(const Tensor& tensor);

}  // namespace genscope::ggml
