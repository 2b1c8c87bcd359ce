#pragma once

#include <map>

#include "core/engine/cache/kv_cache.h"
#include "core/engine/cache/recurrent_cache.h"

namespace genscope {

/// All that a model remembers between steps. Each step ends in `commit` or `rollBack`.
class Cache {
public:
    using LayerAndShard = std::pair<int64_t, int64_t>;

    explicit Cache(CacheKind kind) : kind_(kind) {}

    CacheKind kind() const { return kind_; }

    /// Positions seen, padding included.
    int64_t length() const { return length_; }

    /// The slots of a static cache. They never shrink.
    int64_t capacity() const { return capacity_; }
    void reserve(int64_t slots) { capacity_ = std::max(capacity_, slots); }
    /// The length that the input in hand will bring it to, so that a dynamic cache grows once for a long prompt.
    void expect(int64_t length) { expected_ = length; }

    KvCache& keysAndValues(int64_t layer, int64_t shard, std::optional<int64_t> window);
    RecurrentCache& recurrent(int64_t layer, int64_t shard) { return recurrent_[{layer, shard}]; }

    /// Of each shard of a layer.
    std::vector<RecurrentState> statesOf(int64_t layer) const;
    std::vector<KeysAndValues> slotsOf(int64_t layer, int64_t position) const;

    /// Each gives a part of the above for the caller to write to. `rollBack` brings back what it held.
    const Tensor& writableState(const Tensor& part);
    const Tensor& writableSlots(const Tensor& part);

    /// A way back to this length. It holds until the cache goes back further, or slots are written to from outside.
    struct Snapshot {
        int64_t length = 0;
        int64_t outsideWrites = 0;
        int64_t bytes = 0;
        std::map<LayerAndShard, KvCache::Snapshot> keysAndValues;
        std::map<LayerAndShard, RecurrentState> recurrent;
    };
    Snapshot snapshot() const;
    bool keepsSlotsOf(const Snapshot& snapshot) const { return snapshot.outsideWrites == outsideWrites_; }
    void restore(const Snapshot& snapshot);

    /// Lets the step's next slice go on from this one. `commit` and `rollBack` are still of the whole step.
    void commitSlice(int64_t fed);
    void commit(int64_t fed);
    void rollBack();

private:
    CacheKind kind_;
    int64_t length_ = 0;
    int64_t sliced_ = 0;  // of the length, what the step under way has added
    int64_t capacity_ = 0;
    int64_t expected_ = 0;
    int64_t outsideWrites_ = 0;
    std::map<LayerAndShard, KvCache> keysAndValues_;
    std::map<LayerAndShard, RecurrentCache> recurrent_;
    std::vector<std::pair<Tensor, Tensor>> overwritten_;  // each part, and what it held
};

}  // namespace genscope
