#pragma once

#include "core/engine/cache/kv_cache.h"
#include "core/engine/generate/sequence.h"
#include "core/target/tampering.h"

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

    // A right plan leaves these empty.
    std::map<std::string, Device> misplaced;  // inputs that go there, and not to the layers that take them
    bool advancesCallersPositions = false;
    bool ignoresEos = false;
    bool ignoresTemperature = false;
    std::map<int64_t, int64_t> forcedTokens;  // by row
    std::vector<Edit> tensorEdits;
};

struct CacheLayout {
    CacheKind kind = CacheKind::Dynamic;
    int64_t length = 0;
    int64_t capacity = 0;  // of a static cache
};

/// Feeds a stretch of the padded sequence: what the cache has not seen. Prefill, a chunk of it, decode, an injection
/// and a restart differ in nothing else.
StepPlan planStep(const Sequence& sequence, const ModelInfo& model, const CacheLayout& cache, Range stretch);

/// Only the slots, positions and masks of a step that feeds these slots.
StepPlan planSlots(const Sequence& sequence, const ModelInfo& model, const CacheLayout& cache, Range slots);

}  // namespace genscope
