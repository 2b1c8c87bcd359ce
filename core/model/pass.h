#pragma once

#include <functional>

#include "core/cache/cache.h"
#include "core/device/summaries.h"
#include "core/model/step_inputs.h"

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

/// For looking at full tensors, which the record does not keep. They are valid only during the call.
struct Probe {
    std::function<void(int64_t layer, const Tensor& hidden)> layerOutput;
    std::function<void(const AttentionCall&)> attention;
};

/// One forward call under way. Layers get their inputs and reach other devices only through it, so the record holds
/// what they really received.
class Pass {
public:
    Pass(Cache& cache, Workspace& workspace, StepRecord& record, Probe probe = {})
        : cache_(cache), workspace_(workspace), record_(record), probe_(std::move(probe)), summaries_(workspace) {}

    const Probe& probe() const { return probe_; }
    Cache& cache() { return cache_; }
    Workspace& workspace() { return workspace_; }
    /// The record lacks its summaries until these are delivered. Its layers may have moved by then: keep indices.
    SummaryQueue& summaries() { return summaries_; }
    StepRecord& record() { return record_; }

    /// -1 before the first layer; the layer count for the head.
    int64_t layer() const { return layer_; }
    void moveTo(int64_t layer) { layer_ = layer; }

    /// Lists a tensor among the step's inputs, once for each path and device. Returns its index there.
    int64_t noteInput(const std::string& path, const Tensor& tensor);
    /// Lists them all, and the masks' contents.
    void noteInputs(const LayerInputs& inputs);

    /// Copies, and records the transfer if the devices differ.
    void transfer(const Tensor& from, const Tensor& to, const std::string& what);
    /// The tensor itself if it is on `device`, or else a copy there.
    Tensor send(const Tensor& tensor, Device device, const std::string& what);

    /// Starts the record of the current layer, which has a shard for each part of `hidden`.
    void beginLayer(const StepInputs& inputs, std::span<const Tensor> hidden);
    void endLayer(const Tensor& output);

    // For the blocks of the current layer.
    const Tensor& positions(size_t shard);
    const Mask& mask(size_t shard, const std::string& kind);
    std::span<const int64_t> slots() const { return inputs_->slots; }
    ShardRecord& shardRecord(size_t shard) { return record_.layers.back().shards[shard]; }
    const MaskRecord& maskRecord() const { return record_.masks[record_.layers.back().mask.value()]; }

    /// Digests the inputs again, now that the step is over.
    void finish();

private:
    int64_t listInput(InputRecord input, const Tensor& watched);
    int64_t noteMaskInput(const std::string& kind, const Mask& mask);
    int64_t noteMaskContents(const std::string& kind, const StepMask& given);

    Cache& cache_;
    Workspace& workspace_;
    StepRecord& record_;
    Probe probe_;
    SummaryQueue summaries_;
    int64_t layer_ = -1;
    const StepInputs* inputs_ = nullptr;
    std::vector<Device> shards_;
    std::vector<Tensor> watched_;               // for each of the record's inputs
    std::map<const void*, int64_t> masksRead_;  // by their data
};

}  // namespace genscope
