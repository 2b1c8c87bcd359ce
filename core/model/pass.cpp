#include "core/model/pass.h"

#include <cmath>

#include "core/device/ops.h"

namespace genscope {
namespace {

InputRecord describeInput(const std::string& path, const Tensor& tensor) {
    return {path, tensor.shape().toShape(), nameOf(tensor.dtype()), tensor.device().name(), tensor.bytes()};
}

MaskRecord readMask(const std::string& kind, const StepMask& given) {
    const Tensor& runs = given.mask.runs;
    MaskRecord record{kind, runs.size(0), runs.size(1), given.mask.keys, given.firstKey};
    record.runs.resize(record.rows * record.queries);
    const std::vector<int64_t> ends = ops::readIntegers(runs);
    for (int64_t run = 0; 2 * run < std::ssize(ends); ++run) {
        const Range keys{ends[2 * run], ends[2 * run + 1]};
        if (keys.size() > 0) record.runs[run / runs.size(2)].push_back(keys);
    }
    return record;
}

}  // namespace

int64_t Pass::listInput(InputRecord input, const Tensor& watched) {
    const auto known = std::ranges::find_if(record_.inputs, [&](const InputRecord& other) {
        return other.path == input.path && other.device == input.device;
    });
    if (known != record_.inputs.end()) return known - record_.inputs.begin();
    if (watched.defined()) input.before = Digest{digestOf(watched, workspace_)};
    record_.inputs.push_back(std::move(input));
    watched_.push_back(watched);
    return std::ssize(watched_) - 1;
}

int64_t Pass::noteInput(const std::string& path, const Tensor& tensor) {
    return listInput(describeInput(path, tensor), tensor);
}

int64_t Pass::noteMaskInput(const std::string& kind, const Mask& mask) {
    InputRecord input = describeInput("attention_mask." + kind, mask.runs);
    input.shape = {mask.runs.size(0), mask.runs.size(1), mask.keys};
    input.dtype = "runs";
    return listInput(std::move(input), mask.runs);
}

int64_t Pass::noteMaskContents(const std::string& kind, const StepMask& given) {
    const auto [known, isNew] = masksRead_.try_emplace(given.mask.runs.data());
    if (isNew) {
        MaskRecord contents = readMask(kind, given);
        known->second = std::ranges::find(record_.masks, contents) - record_.masks.begin();
        if (known->second == std::ssize(record_.masks)) record_.masks.push_back(std::move(contents));
    }
    return known->second;
}

void Pass::noteInputs(const LayerInputs& inputs) {
    if (inputs.positions.defined()) noteInput("position_ids", inputs.positions);
    for (const auto& [kind, given] : inputs.masks) {
        noteMaskInput(kind, given.mask);
        noteMaskContents(kind, given);
    }
}

void Pass::transfer(const Tensor& from, const Tensor& to, const std::string& what) {
    ops::transfer(from, to);
    if (from.device() == to.device()) return;
    TransferRecord transfer{what, from.device().name(), to.device().name(), from.bytes(), layer_};
    auto& transfers = record_.transfers;
    for (auto same = transfers.rbegin(); same != transfers.rend() && same->layer == layer_; ++same) {
        if (same->what != what || same->from != transfer.from || same->to != transfer.to) continue;
        same->bytes += transfer.bytes;
        return;
    }
    transfers.push_back(std::move(transfer));
}

Tensor Pass::send(const Tensor& tensor, Device device, const std::string& what) {
    if (tensor.device() == device) return tensor;
    Tensor copy = workspace_.take(device, tensor.dtype(), tensor.shape());
    transfer(tensor, copy, what);
    return copy;
}

void Pass::beginLayer(const StepInputs& inputs, std::span<const Tensor> hidden) {
    inputs_ = &inputs;
    shards_.clear();
    LayerRecord& record = record_.layers.emplace_back(LayerRecord{.layer = layer_});
    for (const Tensor& part : hidden) {
        shards_.push_back(part.device());
        // Not watched: the layers add to it in place.
        record.shards.push_back({part.device().name(), {listInput(describeInput("hidden_states", part), {})}});
    }
}

void Pass::endLayer(const Tensor& output) {
    if (probe_.layerOutput) probe_.layerOutput(layer_, output);
    LayerRecord& record = record_.layers.back();
    record.projection.shape = {output.size(0), output.size(1), kernels::kProjections};
    record.norm.shape = {output.size(0), output.size(1)};
    summaries_.add(output, output.size(2), 1, {}, [this, index = record_.layers.size() - 1](auto positions) {
        LayerRecord& layer = record_.layers[index];
        for (const Summary& position : positions) {
            for (const double sum : position.projection) layer.projection.values.push_back(static_cast<float>(sum));
            layer.norm.values.push_back(static_cast<float>(std::sqrt(position.squares)));
            layer.nonFinite += position.nonFinite;
        }
    });
}

const Tensor& Pass::positions(size_t shard) {
    const Tensor& given = inputs_->byDevice.at(shards_[shard]).positions;
    shardRecord(shard).inputs.push_back(noteInput("position_ids", given));
    return given;
}

const Mask& Pass::mask(size_t shard, const std::string& kind) {
    const StepMask& given = inputs_->byDevice.at(shards_[shard]).masks.at(kind);
    shardRecord(shard).inputs.push_back(noteMaskInput(kind, given.mask));
    record_.layers.back().mask = noteMaskContents(kind, given);
    return given.mask;
}

void Pass::finish() {
    for (size_t input = 0; input < watched_.size(); ++input) {
        if (watched_[input].defined()) record_.inputs[input].after = Digest{digestOf(watched_[input], workspace_)};
    }
}

}  // namespace genscope
