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
std::string whyShort(const Evidence& seen, int64_t columns) {
    const StepRecord& step = seen.step;
    const FedSequence& first = seen.sequences()[0];
    const int64_t lacking = step.past + step.fed - columns;
    const auto isAdded = [](const Entry& entry) { return entry.id == kNoToken && entry.standsFor == kNoToken; };
    if (lacking == std::ranges::count_if(first.held->entries, isAdded) || lacking == prefixLength(seen, first) ||
        countsIds(seen, first, columns) ||
        (first.lastStep == nullptr && lacking == step.past && step.fed > 1 && first.held->first > 0)) {
        return fmt::format(
            "It covers only the tokens, and leaves out the {} before or among them, of a prefix, a soft prompt, an "
            "image or audio. Give it a one for each of those too",
            countOf(lacking, "position"));
    }
    if (first.goesOn() && lacking == step.fed)
        return "The loop probably does not extend it. Append a column of ones for each new position";
    if (columns == step.fed)
        return "It covers only what is fed, and leaves out the cached past. Pass the mask of the whole sequence";
    const KvRecord* kv = step.layers.empty() || step.layers[0].shards.empty() || !step.layers[0].shards[0].kv
                             ? nullptr
                             : &*step.layers[0].shards[0].kv;
    if (kv != nullptr && kv->shape.size() == 4 &&
        (columns - step.fed == kv->shape[3] || columns - step.fed == kv->shape[1]))
        return fmt::format(
            "It fits a past of {}, which is another size of the cached keys {}, so their length was probably read from "
            "the wrong axis. Use get_seq_length()",
            columns - step.fed, formatShape(kv->shape));
    return fmt::format(
        "It is {} short, so it was probably built from another length than the cache's. Build it from that and the "
        "input's",
        countOf(lacking, "column"));
}

Outcome callersMask(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const auto given = std::ranges::find(step.inputs, input::kMask, &InputRecord::path);
    const bool attends = std::ranges::any_of(
        seen.model.layers, [](const LayerInfo& layer) { return !layer.mask.empty() && layer.mask != kRecurrent; });
    const int64_t needed = step.past + step.fed;
    if (!attends || given == step.inputs.end() || given->shape.size() != 2 || given->shape[1] >= needed) return {};
    return Observation{
        .facts = fmt::format("Step {} was given an attention mask of {} columns, but the cache holds {} and {} more "
                             "are fed, so it needs {}. {}.",
                             step.step, given->shape[1], step.past, step.fed, needed, whyShort(seen, given->shape[1])),
        .marks = {{.expected = fmt::format("{} columns", needed), .seen = std::to_string(given->shape[1])}}};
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
        return Observation{
            .facts = fmt::format("At step {}, layer {} got a mask of rows × queries × keys {}, where {} covers the "
                                 "past and what is fed. It was probably built from another length. Build it from "
                                 "the cache's length and the input's.",
                                 step.step, layer.layer, formatShape(given), formatShape(due)),
            .layer = layer.layer,
            .marks = {{.mask = mask.kind, .expected = formatShape(due), .seen = formatShape(given)}}};
    }
    return {};
}

}  // namespace

Rule maskShape() {
    return {.name = "mask-shape",
            .holdsWhen = "each mask covers the past plus what is fed",
            .view = RuleView::Masks,
            .causes = {"input-continuity", "position-count", "cache-overflow", "frozen-shape", "cache-growth"},
            .check = judgeMaskShape,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
