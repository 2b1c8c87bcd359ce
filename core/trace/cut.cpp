#include "core/trace/cut.h"

#include <algorithm>
#include <cmath>

#include "core/trace/outlines.h"

namespace genscope {
namespace {

bool isAmong(const SequenceRecord& sequence, const std::set<int64_t>& requests) {
    return sequence.request && requests.contains(*sequence.request);
}

/// The items at these places, each of which is `width` values. Nothing from a list that is too short.
template <typename List>
List pick(const List& values, std::span<const int64_t> places, int64_t width = 1) {
    List picked;
    if (std::ssize(values) < (places.back() + 1) * width) return picked;
    for (const int64_t place : places)
        picked.insert(picked.end(), values.begin() + (place * width), values.begin() + ((place + 1) * width));
    return picked;
}

/// Along the second axis, since there is one row.
template <typename T>
Array<T> pick(const Array<T>& array, std::span<const int64_t> places) {
    if (array.shape.size() < 2) return {};
    Array<T> picked{array.shape, pick(array.values, places, array.shape.size() > 2 ? array.shape[2] : 1)};
    picked.shape[1] = std::ssize(places);
    return picked.values.empty() ? Array<T>() : picked;
}

std::optional<int64_t> placeAmong(std::span<const int64_t> kept, int64_t index) {
    const auto found = std::ranges::lower_bound(kept, index);
    return found != kept.end() && *found == index ? std::optional(found - kept.begin()) : std::nullopt;
}

PoolRecord cutPool(const PoolRecord& pool, std::span<const int64_t> sequences, std::span<const int64_t> places) {
    PoolRecord cut{.released = pool.released, .ended = pool.ended};
    for (const PagedKeys& keys : pool.keys) {
        cut.keys.push_back({keys.layers, keys.blockSize, pick(keys.slots, places), {}, keys.copies, keys.loaded});
        for (const TableChange& change : keys.changes) {
            if (const auto index = placeAmong(sequences, change.sequence))
                cut.keys.back().changes.push_back({*index, change.first, change.blocks});
        }
    }
    for (const PagedStates& states : pool.states) {
        cut.states.push_back({states.layers, pick(states.slots, sequences), pick(states.before, sequences),
                              pick(states.after, sequences)});
    }
    return cut;
}

FloatArray cutParts(const FloatArray& parts, std::span<const int64_t> places) {
    if (parts.values.empty()) return {};
    FloatArray cut{{parts.shape[0], 1, std::ssize(places), parts.shape[3]}};
    const int64_t size = parts.shape[2] * parts.shape[3];
    for (auto part = parts.values.begin(); part != parts.values.end(); part += size)
        std::ranges::copy(pick(std::vector(part, part + size), places, parts.shape[3]), std::back_inserter(cut.values));
    return cut;
}

void cutLayers(const StepRecord& step, std::span<const int64_t> sequences, std::span<const int64_t> places,
               StepRecord& cut) {
    for (const MaskRecord& mask : step.masks) {
        MaskRecord kept{mask.kind, 1, cut.fed, cut.fed, 0, pick(mask.runs, places)};
        kept.runs.resize(cut.fed);
        for (const Runs& runs : kept.runs) kept.keys = std::max(kept.keys, runs.empty() ? 0 : runs.back().end);
        for (const SequenceRecord& sequence : cut.sequences) kept.keys = std::max(kept.keys, endOf(sequence));
        for (const KeyRead& read : mask.reads) {
            if (const auto index = placeAmong(sequences, read.sequence))
                kept.reads.emplace_back(read).sequence = *index;
        }
        cut.masks.push_back(std::move(kept));
    }
    for (const LayerRecord& layer : step.layers) {
        LayerRecord kept{layer.layer, layer.mask, {}, pick(layer.projection, places), pick(layer.norm, places)};
        for (const ShardRecord& shard : layer.shards) kept.shards.push_back({shard.device});
        // The count is for the whole row, and a norm shows whose it was.
        if (std::ranges::any_of(kept.norm.values, [](float norm) { return !std::isfinite(norm); }))
            kept.nonFinite = layer.nonFinite;
        cut.layers.push_back(std::move(kept));
    }
}

}  // namespace

StepRecord cutStep(const StepRecord& step, const std::set<int64_t>& requests) {
    StepRecord cut{emptyOutline(step.branch, step.step)};
    cut.model = step.model;
    cut.isStandIn = step.isStandIn;
    std::vector<int64_t> sequences;
    std::vector<int64_t> places;
    for (const SequenceRecord& sequence : step.sequences) {
        if (!step.pool || !isAmong(sequence, requests)) continue;
        sequences.push_back(&sequence - step.sequences.data());
        SequenceRecord& kept = cut.sequences.emplace_back(sequence);
        kept.begin = std::ssize(places);
        if (kept.outcome) *kept.outcome->choiceIndex += kept.begin - sequence.begin;
        for (int64_t offset = 0; offset < sequence.fed; ++offset) places.push_back(sequence.begin + offset);
    }
    if (sequences.empty()) {
        cut.sequences.emplace_back();
        // The pool changes under the requests that wait, too.
        if (step.pool) cut.pool = {.released = step.pool->released, .ended = step.pool->ended};
        return cut;
    }
    cut.cache = step.cache;
    cut.isServed = requests.size() > 1;
    cut.past = cut.isServed ? 0 : cut.sequences[0].past;
    cut.fed = std::ssize(places);
    cut.failed = step.failed;
    cut.seconds = step.seconds;
    cut.origins = {pick(step.origins[0], places)};
    cut.ids = pick(step.ids, places);
    cut.positions = pick(step.positions, places);
    cut.chosen = {cut.sequences.back().chosen.value_or(kNoToken)};
    cut.rowRecords = {cut.sequences.back().outcome.value_or(RowRecord())};
    cut.source = step.source;
    cut.sourceFunction = step.sourceFunction;
    cut.remarks = step.remarks;
    cut.error = step.error;
    for (const FedEmbedding& embedding : step.embeddings) {
        if (const auto index = placeAmong(places, embedding.index))
            cut.embeddings.emplace_back(embedding).index = *index;
    }
    cutLayers(step, sequences, places, cut);
    cut.parts = cutParts(step.parts, places);
    cut.appliedPositions = pick(step.appliedPositions, places);
    cut.seesAhead = step.seesAhead;
    cut.pool = cutPool(*step.pool, sequences, places);
    return cut;
}

}  // namespace genscope
