#pragma once

#include <optional>
#include <span>

#include "core/engine/device/operands.h"
#include "core/engine/device/workspace.h"
#include "core/trace/records.h"

namespace genscope {

enum class CacheKind : std::uint8_t { Dynamic, Static, None };

/// From "dynamic", "static" or "none". Throws `InputError` for any other.
CacheKind cacheKindNamed(const std::string& name);

/// The keys and values of one shard of one layer. It takes its shape from the first that it is given.
class KvCache {
public:
    /// With a window it is a ring of that many slots, in which position `p` lives at `p % window`.
    KvCache(CacheKind kind, std::optional<int64_t> window) : kind_(kind), window_(window) {}

    /// The slots of a static cache, and the length that a dynamic one is about to reach.
    void setSizes(int64_t capacity, int64_t expected) {
        capacity_ = capacity;
        expected_ = expected;
    }

    /// Where `extend` would copy these keys and their values, if that is one run of slots which are there already. If
    /// they are written there first, and given to `extend` from there, it has nothing to copy.
    std::optional<KeysAndValues> slotsFor(const Tensor& keys, std::span<const int64_t> slots) const;

    /// Takes a step's keys and values, [rows, fed, heads, head_dim], and returns all that the step attends over, oldest
    /// first. Fills `record` before anything can throw. Only a static cache follows `slots`; the others append.
    KeysAndValues extend(const Tensor& keys, const Tensor& values, std::span<const int64_t> slots, Workspace& workspace,
                         KvRecord& record);

    /// Makes a static cache's room before any keys arrive, for keys of [rows, heads, 1, head_dim] like these.
    void preallocate(const Tensor& like) { reserve(like, std::min(capacity_, window_.value_or(capacity_))); }

    /// Where a position's key and value are. Nothing if it is not held.
    std::optional<KeysAndValues> slotOf(int64_t position) const;

    /// What cropping cannot bring back: only a ring drops keys.
    struct Snapshot {
        int64_t length = 0;
        KeysAndValues ring;
    };
    Snapshot snapshot() const;
    void restore(const Snapshot& snapshot);

    void commitSlice();
    void commit();
    void rollBack();

private:
    KeysAndValues append(const KeysAndValues& fresh);
    KeysAndValues writeSlots(const KeysAndValues& fresh, std::span<const int64_t> slots);
    KeysAndValues joinRing(const KeysAndValues& fresh, Workspace& workspace);
    /// What a dynamic cache grows to when it needs `slots`.
    int64_t roomFor(int64_t slots) const;
    void reserve(const Tensor& like, int64_t slots);
    /// The second is empty unless they wrap around.
    std::array<Range, 2> ringSlots(Range positions) const;
    void listRingSlots(Range positions, Runs& slots) const;
    void advance();
    int64_t sliced() const { return stepStart_ ? length_ - stepStart_->length : 0; }
    void describe(const Tensor& like, KvRecord& record) const;
    bool isRing() const { return window_ && kind_ != CacheKind::None; }

    CacheKind kind_;
    std::optional<int64_t> window_;
    int64_t capacity_ = 0;
    int64_t expected_ = 0;
    KeysAndValues held_;
    int64_t length_ = 0;

    // The step under way. A ring is written only on commit, since writing drops old keys.
    int64_t fed_ = 0;
    std::vector<Range> written_;
    KeysAndValues waiting_;
    std::optional<Snapshot> stepStart_;  // once a slice of the step is committed
};

}  // namespace genscope
