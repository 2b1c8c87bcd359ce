#include "core/engine/cache/cache.h"

#include <utility>

#include "core/engine/device/ops.h"

namespace genscope {

KvCache& Cache::keysAndValues(int64_t layer, int64_t shard, std::optional<int64_t> window) {
    KvCache& cache = keysAndValues_.try_emplace({layer, shard}, kind_, window).first->second;
    cache.setSizes(capacity_, expected_);
    return cache;
}

std::vector<RecurrentState> Cache::statesOf(int64_t layer) const {
    std::vector<RecurrentState> states;
    for (const auto& [place, cache] : recurrent_) {
        if (place.first == layer && cache.before().ssm.defined()) states.push_back(cache.before());
    }
    return states;
}

std::vector<KeysAndValues> Cache::slotsOf(int64_t layer, int64_t position) const {
    std::vector<KeysAndValues> slots;
    for (const auto& [place, cache] : keysAndValues_) {
        if (const auto slot = place.first == layer ? cache.slotOf(position) : std::nullopt) slots.push_back(*slot);
    }
    return slots;
}

const Tensor& Cache::writableState(const Tensor& part) {
    return overwritten_.emplace_back(part, ops::clone(part)).first;
}

const Tensor& Cache::writableSlots(const Tensor& part) {
    ++outsideWrites_;
    return writableState(part);
}

Cache::Snapshot Cache::snapshot() const {
    Snapshot saved{length_, outsideWrites_};
    for (const auto& [place, cache] : keysAndValues_) {
        saved.bytes += 2 * (saved.keysAndValues[place] = cache.snapshot()).ring.keys.bytes();
    }
    for (const auto& [place, cache] : recurrent_) {
        const RecurrentState& state = saved.recurrent[place] = cache.snapshot();
        saved.bytes += state.window.bytes() + state.ssm.bytes();
    }
    return saved;
}

void Cache::restore(const Snapshot& snapshot) {
    length_ = snapshot.length;
    for (const auto& [place, saved] : snapshot.keysAndValues) keysAndValues_.at(place).restore(saved);
    for (const auto& [place, saved] : snapshot.recurrent) recurrent_.at(place).restore(saved);
}

void Cache::commitSlice(int64_t fed) {
    for (auto& entry : keysAndValues_) entry.second.commitSlice();
    for (auto& entry : recurrent_) entry.second.commitSlice();
    length_ += fed;
    sliced_ += fed;
}

void Cache::commit(int64_t fed) {
    overwritten_.clear();
    for (auto& entry : keysAndValues_) entry.second.commit();
    for (auto& entry : recurrent_) entry.second.commit();
    length_ += fed - std::exchange(sliced_, 0);
}

void Cache::rollBack() {
    length_ -= std::exchange(sliced_, 0);
    for (; !overwritten_.empty(); overwritten_.pop_back())
        ops::copy(overwritten_.back().second, overwritten_.back().first);
    for (auto& entry : keysAndValues_) entry.second.rollBack();
    for (auto& entry : recurrent_) entry.second.rollBack();
}

}  // namespace genscope
