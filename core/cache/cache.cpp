#include "core/cache/cache.h"

namespace genscope {

KvCache& Cache::keysAndValues(int64_t layer, int64_t shard, std::optional<int64_t> window) {
    KvCache& cache = keysAndValues_.try_emplace({layer, shard}, kind_, window).first->second;
    cache.setCapacity(capacity_);
    return cache;
}

void Cache::commit(int64_t fed) {
    for (auto& entry : keysAndValues_) entry.second.commit();
    for (auto& entry : recurrent_) entry.second.commit();
    length_ += fed;
}

void Cache::rollBack() {
    for (auto& entry : keysAndValues_) entry.second.rollBack();
    for (auto& entry : recurrent_) entry.second.rollBack();
}

}  // namespace genscope
