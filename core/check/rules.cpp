#include <algorithm>

#include "core/check/rule.h"

namespace genscope {

// Each is in a file of its own under rules/.
namespace rules {
using Check = Outcome(const Evidence&);
Check inputContinuity, positionCount, dtypeMismatch, deviceMismatch, cacheShape, cacheOverflow, frozenShape,
    cacheGrowth, maskShape, maskPadding, positionContinuity, maskCausality, stateContinuity, inputMutated, nonFinite,
    stepFailed, embeddingScale;
}  // namespace rules

const std::vector<Rule>& allRules() {
    using enum RuleView;
    using namespace rules;
    // clang-format off
    static const std::vector<Rule> list{
        {"input-continuity", "a step feeds just what the cache has not seen", Cache, {}, inputContinuity},
        {"position-count", "there is one position for each thing fed", Cache, {"input-continuity"}, positionCount},
        {"dtype-mismatch", "every tensor that reaches a layer has a type that suits it", Inputs, {}, dtypeMismatch},
        {"device-mismatch", "every tensor that reaches a layer is on its device", Placement, {}, deviceMismatch},
        {"cache-shape", "each shard of the cache has the heads and width that its projection gives", Placement, {},
         cacheShape},
        {"cache-overflow", "the step fits the cache and the model's context", Cache,
         {"input-continuity", "position-count", "input-mutated"}, cacheOverflow},
        {"frozen-shape", "no size from an earlier step or a warm-up is applied to this one", State,
         {"position-count"}, frozenShape},
        {"cache-growth", "each layer's cache grew by what was fed, and survived from the step before", Cache,
         {"input-continuity", "position-count"}, cacheGrowth},
        {"mask-shape", "each mask covers the past plus what is fed", Masks,
         {"input-continuity", "position-count", "cache-overflow", "frozen-shape", "cache-growth"}, maskShape},
        {"mask-padding", "padding is seen by no real query, enters no state, and no token is chosen from it", Masks,
         {"input-continuity", "mask-shape"}, maskPadding},
        {"position-continuity", "a sequence's positions go on from its last one", Cache,
         {"input-continuity", "position-count", "cache-growth", "mask-padding", "input-mutated"}, positionContinuity},
        {"mask-causality", "a query sees all of its past within its window, and none of its future", Masks,
         {"input-continuity", "position-count", "cache-growth", "mask-shape", "mask-padding", "position-continuity"},
         maskCausality},
        {"state-continuity", "a recurrent layer starts a step from the state in which it ended the last", State,
         {"cache-growth"}, stateContinuity},
        {"input-mutated", "a step leaves its caller's tensors as they were", Inputs, {}, inputMutated},
        {"non-finite", "no NaN or infinity appears", Inputs,
         {"mask-shape", "mask-causality", "non-finite"}, nonFinite},
        {"reference-mismatch", "each layer agrees with a cache-free forward pass over the same sequence", Inputs,
         {"*"}, nullptr},
        {"step-failed", "the step did not throw", Placement, {"*"}, stepFailed},
        {"embedding-scale", "injected rows are about as long as the model's own embeddings", Cache, {},
         embeddingScale},
    };
    // clang-format on
    return list;
}

const Rule* findRule(std::string_view name) {
    const auto found = std::ranges::find_if(allRules(), [&](const Rule& rule) { return rule.name == name; });
    return found == allRules().end() ? nullptr : &*found;
}

}  // namespace genscope
