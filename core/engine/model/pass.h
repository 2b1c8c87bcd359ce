#pragma once

#include <functional>

#include "core/engine/cache/cache.h"
#include "core/engine/device/readback.h"
#include "core/engine/model/per_shard.h"
#include "core/engine/model/step_inputs.h"
#include "core/engine/model/tap.h"

namespace genscope {

/// One shard's attention, as it is about to run. Shapes are those of `ops::attend`.
struct AttentionCall {
    int64_t layer;
    int64_t firstHead;  // of the whole layer's
    const Tensor& queries;
    const Tensor& keys;
    const MaskRecord& mask;
    HeadMap heads;
    double scale;
};

/// What is looked at in a pass. The functions get full tensors, which the record does not keep, for the call alone.
struct PassObserver {
    std::function<void(int64_t layer, const Tensor& hidden)> layerOutput;
    std::function<void(const AttentionCall&)> attention;
    Tap tap;
    bool takesParts = false;     // what each module adds to the stream, which a reference pass is asked for
    bool takesSummaries = true;  // with the digests and the top-k; a replay, which keeps no record, is quicker without
};

/// One forward call under way. Layers get their inputs and reach other devices only through it, so the record holds
/// what they really received.
class Pass {
public:
    Pass(Cache& cache, Workspace& workspace, StepRecord& record, PassObserver probe = {})
        : cache_(cache), workspace_(workspace), record_(record), probe_(std::move(probe)), readback_(workspace) {}

    const PassObserver& probe() const { return probe_; }
    Cache& cache() { return cache_; }
    Workspace& workspace() { return workspace_; }
    /// The record lacks its summaries and digests until this delivers. Its layers may have moved by then: keep indices.
    Readback& readback() { return readback_; }
    StepRecord& record() { return record_; }

    /// -1 before the first layer; the layer count for the head.
    int64_t layer() const { return layer_; }
    void moveTo(int64_t layer) { layer_ = layer; }

    bool isTapped() const { return probe_.tap != nullptr; }
    /// Hands a tensor to the tap, if there is one. Returns whether that has changed it.
    bool show(Shown shown, std::source_location line = std::source_location::current()) const {
        if (!isTapped()) return false;
        shown.line = line;
        return probe_.tap(shown);
    }

    /// Lists a tensor among the step's inputs, once for each path and device. Returns its index there.
    int64_t noteInput(std::string_view path, const Tensor& tensor) { return listInput(path, tensor, true); }
    /// Lists them all, and the masks' contents.
    void noteInputs(const LayerInputs& inputs);

    /// Records a transfer, if the devices differ.
    void noteTransfer(const Tensor& tensor, Device to, std::string_view what);
    /// Copies, and notes that.
    void transfer(const Tensor& from, const Tensor& to, std::string_view what);
    /// The tensor itself if it is on `device`, or else a copy there.
    Tensor send(const Tensor& tensor, Device device, std::string_view what);

    /// So that no list has to grow between layers.
    void makeRoomFor(size_t layers);
    /// Starts the record of the current layer, which has a shard for each part of `hidden`. Gives the buffers for
    /// its output.
    PerShard<Tensor> beginLayer(const StepInputs& inputs, std::span<const Tensor> hidden);
    void endPart(const Tensor& added);
    void endLayer(const Tensor& output);

    // For the modules of the current layer.
    const Tensor& positions(size_t shard);
    const Mask& mask(size_t shard, std::string_view kind);
    std::span<const int64_t> slots() const { return inputs_->slots; }
    ShardRecord& shardRecord(size_t shard) { return record_.layers.back().shards[shard]; }
    const MaskRecord& maskRecord() const { return record_.masks[record_.layers.back().mask.value()]; }

    /// Digests the inputs again, now that the step is over, and has the readback deliver.
    void finish();

private:
    struct ListedInput {
        Device device;
        Tensor watched;
    };
    /// Indices into the record's inputs and masks.
    struct NotedMask {
        int64_t input;
        int64_t contents;
    };

    int64_t listInput(std::string_view path, const Tensor& tensor, bool isWatched);
    NotedMask noteMask(std::string_view kind, const StepMask& given);

    Cache& cache_;
    Workspace& workspace_;
    StepRecord& record_;
    PassObserver probe_;
    Readback readback_;
    int64_t layer_ = -1;
    const StepInputs* inputs_ = nullptr;
    std::vector<Device> shards_;
    std::vector<ListedInput> listed_;         // for each of the record's inputs
    std::map<const void*, NotedMask> masks_;  // by their data
};

/// Keeps the transfers in the order of their layers, and sums those of one layer that go the same way.
void addTransfer(StepRecord& record, TransferRecord transfer);

}  // namespace genscope
