#include <fmt/format.h>

#include "core/engine/device/ops.h"
#include "core/engine/generate/tampering.h"

namespace genscope {
namespace {

/// Positions, slots and masks all come from the cache positions, as they do in transformers.
void useSlots(PendingStep& pending, Range slots) {
    StepPlan wrong = planSlots(pending.sequence, pending.model.info, pending.layout(), slots);
    pending.plan.slots = std::move(wrong.slots);
    pending.plan.positions = std::move(wrong.positions);
    pending.plan.masks = std::move(wrong.masks);
}

template <typename Change>
void changeMasks(PendingStep& pending, bool recurrent, Change change) {
    for (MaskRecord& mask : pending.plan.masks) {
        if ((mask.kind == kRecurrent) == recurrent) change(mask);
    }
}

/// Calls `change(position, row, index)` for every position on every axis.
template <typename Change>
void changePositions(StepPlan& plan, Change change) {
    for (int64_t place = 0; place < std::ssize(plan.positions.values); ++place) {
        change(plan.positions.values[place], place / plan.fed % plan.rows, place % plan.fed);
    }
}

void refeedSingleEmbedding(PendingStep& pending) {
    StepPlan& plan = pending.plan;
    if (plan.fed != 1) return;
    for (int64_t row = 0; row < plan.rows; ++row) {
        const auto items = pending.sequence.row(row);
        const bool isLonePrefix =
            items[0].origin == Origin::Embedding && (items.size() == 1 || items[1].origin == Origin::Generated);
        if (!isLonePrefix) return;
    }
    for (int64_t row = 0; row < plan.rows; ++row) {
        if (plan.items[row].origin == Origin::Generated) plan.items[row] = pending.sequence.row(row)[0];
    }
}

void prefillPositionsFromIds(PendingStep& pending) {
    const StepPlan& plan = pending.plan;
    int64_t embeddings = 0;
    for (int64_t row = 0; row < plan.rows; ++row) {
        const auto items = std::span(plan.items).subspan(row * plan.fed, plan.fed);
        embeddings = std::max<int64_t>(embeddings, std::ranges::count(items, Origin::Embedding, &Item::origin));
    }
    useSlots(pending, {plan.past, plan.past + plan.fed - embeddings});
}

void fullPositionsOnDecode(PendingStep& pending) {
    if (pending.plan.fed == 1) useSlots(pending, {0, pending.plan.past + 1});
}

void nestedMaskOnHost(PendingStep& pending) {
    for (const MaskRecord& mask : pending.plan.masks) {
        pending.plan.misplaced[maskPath(mask.kind)] = pending.model.decoder->host();
    }
}

void cacheHeadsIgnorePlan(PendingStep& pending) {
    if (pending.cache.kind() != CacheKind::Static || pending.cache.length() > 0) return;
    const ModelInfo& model = pending.model.info;
    for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
        const LayerInfo& info = model.layers[layer];
        const auto attention = std::ranges::find(info.blocks, "attention", &ModuleInfo::kind);
        if (attention == info.blocks.end()) continue;
        const Shards& shards = pending.model.decoder->layers()[layer].shards();
        const int64_t heads = (attention->sizes.at("kv_heads") - 1) / std::ssize(shards) + 1;
        for (int64_t shard = 0; shard < std::ssize(shards); ++shard) {
            pending.cache.keysAndValues(layer, shard, info.window)
                .preallocate(Tensor::allocate(shards[shard], dtypeNamed(model.dtype).value(),
                                              {pending.plan.rows, heads, 1, attention->sizes.at("head_dim")}));
        }
    }
}

void unslicedRestart(PendingStep& pending) {
    if (pending.restarted)
        pending.plan = planStep(pending.sequence, pending.model.info, pending.layout(), {0, pending.stretch.end});
}

void sliceWrongAxis(PendingStep& pending) {
    StepPlan& plan = pending.plan;
    if (plan.positions.shape.size() != 3) return;
    const IntArray all =
        planSlots(pending.sequence, pending.model.info, pending.layout(), {0, plan.past + plan.fed}).positions;
    // all[:, -fed:]
    const int64_t rows = std::min(plan.rows, plan.fed);
    const int64_t length = all.shape[2];
    plan.positions = {{all.shape[0], rows, length}};
    for (int64_t axis = 0; axis < all.shape[0]; ++axis) {
        const auto end = all.values.begin() + (axis + 1) * plan.rows * length;
        plan.positions.values.insert(plan.positions.values.end(), end - rows * length, end);
    }
}

void inputsMutatedInPlace(PendingStep& pending) {
    StepPlan& plan = pending.plan;
    plan.advancesCallersPositions = true;
    const IntArray& last = pending.lastPositions;
    if (plan.past == 0 || last.values.empty()) return;
    // The caller counts on from its own tensor, and so from what the last step left in it.
    changePositions(plan, [&](int64_t& position, int64_t row, int64_t index) {
        position = last.values.at((row + 1) * last.shape.back() - 1) + 1 + index;
    });
}

void decodeShapeFrozen(PendingStep& pending) {
    changeMasks(pending, true, [](MaskRecord& mask) {
        mask.keys = 1;
        for (Runs& runs : mask.runs) runs = intersect(runs, Runs{{0, 1}});
    });
}

void positionsCountPadding(PendingStep& pending) {
    const int64_t past = pending.plan.past;
    changePositions(pending.plan, [&](int64_t& position, int64_t, int64_t index) { position = past + index; });
}

void maskAlignedTopLeft(PendingStep& pending) {
    if (pending.plan.fed == 1 || pending.plan.past == 0) return;
    changeMasks(pending, false, [](MaskRecord& mask) {
        for (int64_t line = 0; line < std::ssize(mask.runs); ++line) {
            const int64_t end = std::min(line % mask.queries + 1, mask.keys);
            Range& run = mask.runs[line].front();
            run = {std::min(run.begin, end - 1), end};
        }
    });
}

void windowOffByOne(PendingStep& pending) {
    ModelInfo widened = pending.model.info;
    for (LayerInfo& layer : widened.layers)
        layer.window = layer.window ? std::optional(*layer.window + 1) : std::nullopt;
    const StepPlan& plan = pending.plan;
    const StepPlan wide = planSlots(pending.sequence, widened, pending.layout(), {plan.past, plan.past + plan.fed});
    for (size_t kind = 0; kind < plan.masks.size(); ++kind) {
        MaskRecord& mask = pending.plan.masks[kind];
        const int64_t shift = wide.masks[kind].firstKey - mask.firstKey;
        for (size_t line = 0; line < mask.runs.size(); ++line) {
            mask.runs[line].front().begin = wide.masks[kind].runs[line].front().begin + shift;
        }
    }
}

void stateDroppedBetweenChunks(PendingStep& pending) {
    if (pending.plan.fed == 1) return;
    for (int64_t layer = 0; layer < std::ssize(pending.model.info.layers); ++layer) {
        for (const RecurrentState& state : pending.cache.statesOf(layer)) {
            ops::zero(pending.cache.writableState(state.ssm));
            ops::zero(pending.cache.writableState(state.window));
        }
    }
}

void paddingEntersState(PendingStep& pending) {
    changeMasks(pending, true, [](MaskRecord& mask) { std::ranges::fill(mask.runs, Runs{{0, mask.keys}}); });
}

void embeddingsNeverInjected(PendingStep& pending) {
    for (Item& item : pending.plan.items) {
        if (item.origin == Origin::Embedding) item = {Origin::Prompt, 0};
    }
}

void newTurnTakenForDecode(PendingStep& pending) {
    if (pending.restarted)
        pending.plan = planStep(pending.sequence, pending.model.info, pending.layout(),
                                {pending.stretch.end - 1, pending.stretch.end});
}

void paddingMaskOnlyAtPrefill(PendingStep& pending) {
    if (pending.plan.past == 0) return;
    changeMasks(pending, false, [](MaskRecord& mask) {
        for (Runs& runs : mask.runs) runs.front().begin = mask.kind == kFullAttention ? 0 : runs.front().begin;
    });
}

void eosNeverTested(PendingStep& pending) {
    pending.plan.ignoresEos = true;
}

void temperatureDropped(PendingStep& pending) {
    pending.plan.ignoresTemperature = true;
}

}  // namespace

void applyFault(const Fault& fault, PendingStep& pending) {
    static const std::map<std::string_view, void (*)(PendingStep&)> faults{
        {"refeed-single-embedding", refeedSingleEmbedding},
        {"prefill-positions-from-ids", prefillPositionsFromIds},
        {"full-positions-on-decode", fullPositionsOnDecode},
        {"nested-mask-on-host", nestedMaskOnHost},
        {"cache-heads-ignore-plan", cacheHeadsIgnorePlan},
        {"unsliced-restart", unslicedRestart},
        {"slice-wrong-axis", sliceWrongAxis},
        {"inputs-mutated-in-place", inputsMutatedInPlace},
        {"decode-shape-frozen", decodeShapeFrozen},
        {"positions-count-padding", positionsCountPadding},
        {"mask-aligned-top-left", maskAlignedTopLeft},
        {"window-off-by-one", windowOffByOne},
        {"state-dropped-between-chunks", stateDroppedBetweenChunks},
        {"padding-enters-state", paddingEntersState},
        {"embeddings-never-injected", embeddingsNeverInjected},
        {"new-turn-taken-for-decode", newTurnTakenForDecode},
        {"padding-mask-only-at-prefill", paddingMaskOnlyAtPrefill},
        {"eos-never-tested", eosNeverTested},
        {"temperature-dropped", temperatureDropped},
    };
    faults.at(fault.name)(pending);
}

}  // namespace genscope
