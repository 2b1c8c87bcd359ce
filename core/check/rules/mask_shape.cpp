#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/prompt_match.h"

namespace genscope::rules {
namespace {

/// Whether it has a column for each id of the request, though the model has put several rows in the place of one.
bool countsIds(const Evidence& seen, const FedSequence& sequence, int64_t columns) {
    const Prompt* prompt = promptOf(seen, sequence);
    const auto& entries = sequence.held->entries;
    return prompt != nullptr && std::ranges::any_of(entries, &Entry::isRow) &&
           columns == std::ssize(prompt->ids) + std::ranges::count(entries, Origin::Generated, &Entry::origin);
}

/// From what the mask's width would have been right for.
Cause whyShort(const Evidence& seen, int64_t columns) {
    const StepRecord& step = seen.step;
    const FedSequence& first = seen.sequences()[0];
    const int64_t lacking = step.past + step.fed - columns;
    const auto isAdded = [](const Entry& entry) { return entry.id == kNoToken && entry.standsFor == kNoToken; };
    if (lacking == std::ranges::count_if(first.held->entries, isAdded) || lacking == prefixLength(seen, first) ||
        countsIds(seen, first, columns) ||
        (first.lastStep == nullptr && lacking == step.past && step.fed > 1 && first.held->first > 0)) {
        return {fmt::format(
                    "The mask covers only the tokens, and leaves out the {} of a prefix, soft prompt, image or audio.",
                    countOf(lacking, "position")),
                "Add a column of ones for each of those positions."};
    }
    if (first.goesOn() && lacking == step.fed)
        return {"The loop probably does not extend the mask.", "Append a column of ones for each new position."};
    if (columns == step.fed)
        return {"The mask covers only the new tokens, not the cached past.", "Pass the mask of the whole sequence."};
    const KvRecord* kv = step.layers.empty() || step.layers[0].shards.empty() || !step.layers[0].shards[0].kv
                             ? nullptr
                             : &*step.layers[0].shards[0].kv;
    if (kv != nullptr && kv->shape.size() == 4 &&
        (columns - step.fed == kv->shape[3] || columns - step.fed == kv->shape[1]))
        return {fmt::format("The mask fits a past of {}, which is another dimension of the cached keys {}, so the "
                            "cache length was probably read from the wrong axis.",
                            columns - step.fed, formatShape(kv->shape)),
                "Use get_seq_length()."};
    return {.fix = "Build the mask from the cache length plus the input length."};
}

Outcome callersMask(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const auto given = std::ranges::find(step.inputs, input::kMask, &InputRecord::path);
    const bool attends = std::ranges::any_of(
        seen.model.layers, [](const LayerInfo& layer) { return !layer.mask.empty() && layer.mask != kRecurrent; });
    const int64_t needed = step.past + step.fed;
    if (!attends || given == step.inputs.end() || given->shape.size() != 2 || given->shape[1] >= needed) return {};
    const int64_t columns = given->shape[1];
    const std::string facts = fmt::format(
        "Step {} was given an attention mask with {}, which is {} short. It needs {}: {} for the KV cache and {} for "
        "the new input.",
        step.step, countOf(columns, "column"), needed - columns, needed, step.past, step.fed);
    const Mark mark{.expected = fmt::format("{} columns", needed), .seen = std::to_string(columns)};
    return withCause(whyShort(seen, columns), {.facts = facts, .marks = {mark}});
}

Outcome judgeMaskShape(const Evidence& seen) {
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
        if (fits(mask, step) && (mask.keys == due[2] || !seen.failedIn(layer.layer))) continue;
        const Shape given{mask.rows, mask.queries, mask.keys};
        return Observation{.facts = fmt::format("At step {}, layer {} got a mask of shape {} (rows × queries × keys), "
                                                "expected {} to cover the cached past and the new input.",
                                                step.step, layer.layer, formatShape(given), formatShape(due)),
                           .fix = "Build the mask from the cache length plus the input length.",
                           .layer = layer.layer,
                           .marks = {{.mask = mask.kind, .expected = formatShape(due), .seen = formatShape(given)}}};
    }
    return {};
}

}  // namespace

Rule maskShape() {
    return {.name = "mask-shape",
            .holdsWhen = "each attention mask covers the cached tokens plus the new ones",
            .view = RuleView::Masks,
            .causes = {"input-continuity", "position-count", "cache-overflow", "frozen-shape", "cache-growth"},
            .check = judgeMaskShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
