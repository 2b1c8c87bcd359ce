#include "core/engine/cache/kv_cache.h"

#include <utility>

#include <fmt/format.h>

#include "core/base/error.h"
#include "core/engine/device/ops.h"

namespace genscope {
namespace {

Dims withSlots(const Tensor& like, int64_t slots) {
    return {like.size(0), like.size(1), slots, like.size(3)};
}

KeysAndValues allocate(const Tensor& like, int64_t slots) {
    return {Tensor::allocate(like.device(), like.dtype(), withSlots(like, slots)),
            Tensor::allocate(like.device(), like.dtype(), withSlots(like, slots))};
}

void copy(const KeysAndValues& from, const KeysAndValues& to) {
    ops::copy(from.keys, to.keys);
    ops::copy(from.values, to.values);
}

KeysAndValues clone(const KeysAndValues& from) {
    return {ops::clone(from.keys), ops::clone(from.values)};
}

void zero(const KeysAndValues& slots) {
    ops::zero(slots.keys);
    ops::zero(slots.values);
}

/// Spreads consecutive slots of `from` over `runs` of `to`.
void scatter(const KeysAndValues& from, const KeysAndValues& to, std::span<const Range> runs) {
    int64_t done = 0;
    for (const Range run : runs) {
        copy(from.slots({done, done + run.size()}), to.slots(run));
        done += run.size();
    }
}

}  // namespace

CacheKind cacheKindNamed(const std::string& name) {
    if (name == "dynamic") return CacheKind::Dynamic;
    if (name == "static") return CacheKind::Static;
    if (name == "none") return CacheKind::None;
    throw InputError(name, "not a kind of cache; use dynamic, static or none");
}

std::optional<KeysAndValues> KvCache::slotsFor(const Tensor& keys, std::span<const int64_t> slots) const {
    const Tensor& held = held_.keys;
    if (isRing() || !held.defined() || held.device() != keys.device() || held.dtype() != keys.dtype() ||
        withSlots(held, keys.size(1)) != keys.transposed(1, 2).shape()) {
        return std::nullopt;
    }
    Range run{length_, length_ + keys.size(1)};
    if (kind_ == CacheKind::Static) {
        const auto isGap = [](int64_t slot, int64_t next) { return next != slot + 1; };
        if (held_.slotCount() != capacity_ || std::ssize(slots) != run.size() ||
            std::ranges::adjacent_find(slots, isGap) != slots.end()) {
            return std::nullopt;
        }
        run = {slots.front(), slots.back() + 1};
    }
    return Range{0, held_.slotCount()}.contains(run) ? std::optional(held_.slots(run)) : std::nullopt;
}

KeysAndValues KvCache::extend(const Tensor& keys, const Tensor& values, std::span<const int64_t> slots,
                              Workspace& workspace, KvRecord& record) {
    KeysAndValues fresh{keys.transposed(1, 2), values.transposed(1, 2)};
    record.keyProjection = keys.shape().toShape();
    record.valueProjection = values.shape().toShape();
    record.keyProjection[1] += sliced();
    record.valueProjection[1] += sliced();
    describe(fresh.keys, record);
    if (kind_ == CacheKind::None) return fresh;
    if (kind_ == CacheKind::Static && !slots.empty() && std::ranges::max(slots) >= capacity_) {
        throw std::runtime_error(fmt::format("the static cache has {} slots, and this step writes slot {}", capacity_,
                                             std::ranges::max(slots)));
    }
    if (held_.keys.defined() && withSlots(held_.keys, 0) != withSlots(fresh.keys, 0)) {
        throw std::runtime_error(fmt::format("keys of shape {} do not fit a cache of shape {}",
                                             formatShape(fresh.keys.shape()), formatShape(record.shape)));
    }
    fed_ = fresh.slotCount();
    KeysAndValues all = isRing()                     ? joinRing(fresh, workspace)
                        : kind_ == CacheKind::Static ? writeSlots(fresh, slots)
                                                     : append(fresh);
    describe(fresh.keys, record);
    return all;
}

KeysAndValues KvCache::append(const KeysAndValues& fresh) {
    if (held_.slotCount() < length_ + fed_) reserve(fresh.keys, roomFor(length_ + fed_));
    written_ = {{length_, length_ + fed_}};
    scatter(fresh, held_, written_);
    return held_.slots({0, length_ + fed_});
}

KeysAndValues KvCache::writeSlots(const KeysAndValues& fresh, std::span<const int64_t> slots) {
    if (std::ssize(slots) != fed_) {
        throw std::runtime_error(fmt::format("the cache was given {} slots for {} keys", slots.size(), fed_));
    }
    if (held_.slotCount() < capacity_) reserve(fresh.keys, capacity_);
    for (const int64_t slot : slots) genscope::extend(written_, slot);
    scatter(fresh, held_, written_);
    return held_;
}

KeysAndValues KvCache::joinRing(const KeysAndValues& fresh, Workspace& workspace) {
    const int64_t window = *window_;
    const int64_t length = length_ + fed_;
    if (held_.slotCount() < std::min(length, window)) {
        reserve(fresh.keys, std::min(window, roomFor(length)));
    }

    const int64_t kept = std::min(length_, window);
    const Dims shape = withSlots(fresh.keys, kept + fed_);
    const Tensor& like = fresh.keys;
    KeysAndValues joined{workspace.take(like.device(), like.dtype(), shape),
                         workspace.take(like.device(), like.dtype(), shape)};
    int64_t done = 0;
    for (const Range run : ringSlots({length_ - kept, length_})) {
        if (run.size() > 0) copy(held_.slots(run), joined.slots({done, done + run.size()}));
        done += run.size();
    }
    copy(fresh, joined.slots({kept, kept + fed_}));

    const int64_t lasting = std::min(fed_, window);
    if (waiting_.slotCount() != lasting) waiting_ = allocate(like, lasting);
    copy(fresh.slots({fed_ - lasting, fed_}), waiting_);
    listRingSlots({length - lasting, length}, written_);
    return joined;
}

int64_t KvCache::roomFor(int64_t slots) const {
    // Doubling would waste gigabytes of a GPU. A copy in each 1,024 steps is little beside attention's reading them
    // all.
    constexpr int64_t kMostSpare = 1024;
    const int64_t needed = std::max(slots, expected_);
    return needed + std::min(needed, kMostSpare);
}

void KvCache::reserve(const Tensor& like, int64_t slots) {
    const KeysAndValues larger = allocate(like, slots);
    const int64_t old = held_.slotCount();
    if (old > 0) copy(held_, larger.slots({0, old}));
    // Attention reads a static cache's unwritten slots, and a mask does not hide a NaN.
    if (kind_ == CacheKind::Static) zero(larger.slots({old, slots}));
    held_ = larger;
}

std::array<Range, 2> KvCache::ringSlots(Range positions) const {
    const int64_t window = *window_;
    const int64_t begin = positions.begin % window;
    const int64_t end = begin + positions.size();
    return {Range{begin, std::min(end, window)}, Range{0, std::max<int64_t>(end - window, 0)}};
}

void KvCache::listRingSlots(Range positions, Runs& slots) const {
    slots.clear();
    std::ranges::copy_if(ringSlots(positions), std::back_inserter(slots), [](Range run) { return run.size() > 0; });
}

void KvCache::describe(const Tensor& like, KvRecord& record) const {
    const bool isStatic = kind_ == CacheKind::Static;
    const int64_t length = length_ + fed_;
    const Tensor& held = held_.keys.defined() ? held_.keys : like;
    const Dims shape = withSlots(held, isRing() ? std::min(length, *window_) : isStatic ? capacity_ : length);
    record.kind = isRing() ? "ring" : isStatic ? "static" : kind_ == CacheKind::Dynamic ? "dynamic" : "none";
    record.dtype = nameOf(held.dtype());
    record.shape.assign(shape.begin(), shape.end());
    if (isStatic) record.capacity = capacity_;
    record.lengthBefore = length_ - sliced();
    record.lengthAfter = length;
    record.written = written_;
    if (stepStart_) {
        const int64_t oldest = std::max(record.lengthBefore, length - window_.value_or(length));
        record.written = {{oldest, length}};
        if (isRing()) listRingSlots({oldest, length}, record.written);
    }
    record.bytes = 2 * shape.product() * sizeOf(held.dtype());
}

std::optional<KeysAndValues> KvCache::slotOf(int64_t position) const {
    const int64_t oldest = isRing() ? std::max<int64_t>(length_ - *window_, 0) : 0;
    if (!held_.keys.defined() || !Range{oldest, length_}.contains(position)) return std::nullopt;
    const int64_t slot = isRing() ? position % *window_ : position;
    return held_.slots({slot, slot + 1});
}

KvCache::Snapshot KvCache::snapshot() const {
    return {length_, isRing() ? clone(held_) : KeysAndValues()};
}

void KvCache::restore(const Snapshot& snapshot) {
    length_ = snapshot.length;
    if (isRing()) held_ = clone(snapshot.ring);
    rollBack();
}

void KvCache::commitSlice() {
    if (!stepStart_) stepStart_ = snapshot();
    advance();
}

void KvCache::commit() {
    stepStart_.reset();
    advance();
}

void KvCache::advance() {
    if (isRing()) scatter(waiting_, held_, written_);
    length_ += fed_;
    fed_ = 0;
    written_.clear();
}

void KvCache::rollBack() {
    if (const auto start = std::exchange(stepStart_, std::nullopt)) {
        length_ = start->length;
        if (isRing()) held_ = start->ring;
    }
    if (length_ == 0) held_ = waiting_ = {};
    if (kind_ == CacheKind::Static && !isRing() && length_ < held_.slotCount()) {
        zero(held_.slots({length_, held_.slotCount()}));
    }
    fed_ = 0;
    written_.clear();
}

}  // namespace genscope
