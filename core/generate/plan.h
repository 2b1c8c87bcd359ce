#pragma once

#include "core/cache/kv_cache.h"
#include "core/generate/sequence.h"

namespace genscope {

/// Everything about one forward call, as plain data.
struct StepPlan {
    int64_t rows = 0;
    int64_t past = 0;
    int64_t fed = 0;
    std::vector<Item> items;  // [rows, fed]
    IntArray positions;       // [rows, fed], or [axes, rows, fed]
    std::vector<int64_t> slots;
    std::vector<MaskRecord> masks;  // one for each kind of layer
};

struct CacheLayout {
    CacheKind kind = CacheKind::Dynamic;
    int64_t length = 0;
    int64_t capacity = 0;  // of a static cache
};

/// Feeds what the cache has not seen, up to the position `end` of the padded sequence. Prefill, a chunk of it, decode,
/// an injection and a restart differ in nothing else.
StepPlan planStep(const Sequence& sequence, const ModelInfo& model, const CacheLayout& cache, int64_t end);

}  // namespace genscope
