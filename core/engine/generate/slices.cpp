#include "core/engine/generate/slices.h"

#include "core/engine/generate/plan_inputs.h"

namespace genscope {
namespace {

/// The step's own inputs, with their masks and transfers. The slices are planned afresh, and never touch these.
void noteWholeInputs(const PendingStep& pending, StepRecord& whole) {
    Workspace workspace;
    Pass pass(pending.cache, workspace, whole);
    const StepInputs inputs = makeInputs(pending.plan, pending.sequence, pending.model, pass).inputs;
    pass.noteInput("input_ids", inputs.ids.values);
    if (inputs.embeddings.defined()) pass.noteInput("inputs_embeds", inputs.embeddings);
    for (const auto& onDevice : inputs.byDevice) pass.noteInputs(onDevice.second);
    pass.finish();
}

/// Only hidden states can be new: they are not among the caller's inputs.
int64_t counterpartOf(InputRecord input, StepRecord& whole) {
    const auto known = std::ranges::find_if(whole.inputs, [&](const InputRecord& other) {
        return other.path == input.path && other.device == input.device;
    });
    if (known != whole.inputs.end()) return known - whole.inputs.begin();
    input.bytes = input.bytes / input.shape[1] * whole.fed;
    input.shape[1] = whole.fed;
    whole.inputs.push_back(std::move(input));
    return std::ssize(whole.inputs) - 1;
}

/// Both are [rows, positions, ...].
void place(const FloatArray& part, Range slice, int64_t fed, FloatArray& whole) {
    if (part.values.empty()) return;
    const int64_t perRow = std::ssize(part.values) / part.shape[0];
    const int64_t width = perRow / slice.size();
    whole.shape = part.shape;
    whole.shape[1] = fed;
    whole.values.resize(part.shape[0] * fed * width);
    for (int64_t row = 0; row < part.shape[0]; ++row) {
        std::copy_n(part.values.begin() + row * perRow, perRow,
                    whole.values.begin() + (row * fed + slice.begin) * width);
    }
}

/// The caches describe the step so far, so a later slice's shards replace the earlier ones.
void addLayer(LayerRecord part, Range slice, int64_t fed, LayerRecord& whole) {
    for (size_t shard = 0; shard < whole.shards.size(); ++shard) {
        const auto& earlier = whole.shards[shard].state;
        auto& state = part.shards[shard].state;
        if (!earlier || !state) continue;
        state->length += earlier->length;
        std::ranges::transform(state->padding, earlier->padding, state->padding.begin(), std::plus());
    }
    whole.layer = part.layer;
    whole.mask = part.mask;
    whole.shards = std::move(part.shards);
    whole.nonFinite += part.nonFinite;
    place(part.projection, slice, fed, whole.projection);
    place(part.norm, slice, fed, whole.norm);
}

void addSlice(StepRecord part, Range slice, StepRecord& whole) {
    whole.layers.resize(part.layers.size());
    for (size_t layer = 0; layer < part.layers.size(); ++layer) {
        for (ShardRecord& shard : part.layers[layer].shards) {
            for (int64_t& input : shard.inputs) input = counterpartOf(part.inputs[input], whole);
        }
        addLayer(std::move(part.layers[layer]), slice, whole.fed, whole.layers[layer]);
    }
    for (TransferRecord& transfer : part.transfers) addTransfer(whole, std::move(transfer));
}

}  // namespace

std::vector<float> forwardInSlices(const PendingStep& pending, int64_t sliceLength, Workspace& workspace,
                                   StepRecord& record, const PassObserver& probe, const Progress& progress) {
    StepRecord whole = record;
    noteWholeInputs(pending, whole);
    std::vector<float> logits;
    const int64_t fed = pending.plan.fed;
    for (const Range slice : deal(fed, (fed - 1) / sliceLength + 1)) {
        const bool isLast = slice.end == fed;
        const StepPlan plan = planStep(pending.sequence, pending.model.info, pending.layout(),
                                       {pending.stretch.begin + slice.begin, pending.stretch.begin + slice.end});
        const Workspace::Scope scope(workspace);
        StepRecord part;
        Pass pass(pending.cache, workspace, part,
                  isLast ? probe : PassObserver{.takesSummaries = probe.takesSummaries});
        const StepInputs inputs = makeInputs(plan, pending.sequence, pending.model, pass).inputs;
        part.transfers.clear();
        pending.model.decoder->forward(inputs, pass, isLast ? &logits : nullptr, [&](double share) {
            report(progress, static_cast<double>(slice.begin) + share * static_cast<double>(slice.size()),
                   static_cast<double>(fed));
        });
        pass.readback().deliver();
        addSlice(std::move(part), slice, whole);
        if (!isLast) pending.cache.commitSlice(slice.size());
    }
    record = std::move(whole);
    return logits;
}

}  // namespace genscope
