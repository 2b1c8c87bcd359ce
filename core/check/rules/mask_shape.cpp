#include <algorithm>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome callersMask(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const auto given = std::ranges::find(step.inputs, "attention_mask", &InputRecord::path);
    const bool attends = std::ranges::any_of(
        seen.model.layers, [](const LayerInfo& layer) { return !layer.mask.empty() && layer.mask != kRecurrent; });
    const int64_t needed = step.past + step.fed;
    if (!attends || given == step.inputs.end() || given->shape.size() != 2 || given->shape[1] >= needed) return {};
    return Observation{
        .message = fmt::format("Step {} was given an attention mask of {} columns, but the cache holds {} and {} more "
                               "are fed, so it needs {}. The loop probably does not extend it. Append a column of "
                               "ones for each new position.",
                               step.step, given->shape[1], step.past, step.fed, needed),
        .marks = {{.expected = fmt::format("{} columns", needed), .seen = std::to_string(given->shape[1])}}};
}

}  // namespace

Outcome maskShape(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (Outcome outcome = callersMask(seen)) return outcome;
    for (const LayerRecord& layer : step.layers) {
        if (!layer.mask) continue;
        const MaskRecord& mask = step.masks[*layer.mask];
        const bool recurs = mask.kind == kRecurrent;
        Shape due{step.rows, recurs ? 1 : step.fed, recurs ? step.fed : step.past + step.fed - mask.firstKey};
        const KvRecord* kv = layer.shards.empty() || !layer.shards[0].kv ? nullptr : &*layer.shards[0].kv;
        if (kv != nullptr && kv->kind == "static" && kv->capacity) {
            if (step.past + step.fed > *kv->capacity) continue;  // no mask could be right; cache-overflow says so
            due[2] = *kv->capacity;
        }
        // Some kernels cut a wider mask to size, and others throw.
        if (mask.fits(step) && (mask.keys == due[2] || !seen.failedIn(layer.layer))) continue;
        const Shape given{mask.rows, mask.queries, mask.keys};
        return Observation{
            .message = fmt::format("At step {}, layer {} got a mask of rows × queries × keys {}, where {} covers the "
                                   "past and what is fed. It was probably built from another length. Build it from "
                                   "the cache's length and the input's.",
                                   step.step, layer.layer, formatShape(given), formatShape(due)),
            .layer = layer.layer,
            .marks = {{.mask = mask.kind, .expected = formatShape(due), .seen = formatShape(given)}}};
    }
    return {};
}

}  // namespace genscope::rules
