#include "core/engine/model/pass.h"

#include <cmath>

#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"

namespace genscope {
namespace {

static_assert(kernels::kProjections == kProjections, "the trace format fixes their number");

/// Whether each layer's output gets a buffer of its own, so that a GPU can summarise them all in one launch. In a long
/// step a launch is cheap and memory is not, so the layers add in place.
bool keepsOutputs(const Tensor& hidden) {
    constexpr int64_t kMostPositions = 64;
    return hidden.size(0) * hidden.size(1) <= kMostPositions && cuda::serves(hidden.device());
}

MaskRecord readMask(std::string_view kind, const StepMask& given) {
    const Tensor& runs = given.mask.runs;
    MaskRecord record{std::string(kind), runs.size(0), runs.size(1), given.mask.keys, given.firstKey};
    record.runs.resize(record.rows * record.queries);
    for (int64_t run = 0; 2 * run < std::ssize(given.onHost); ++run) {
        const Range keys{given.onHost[2 * run], given.onHost[2 * run + 1]};
        if (keys.size() > 0) record.runs[run / runs.size(2)].push_back(keys);
    }
    return record;
}

}  // namespace

int64_t Pass::listInput(std::string_view path, const Tensor& tensor, bool isWatched) {
    for (int64_t input = 0; input < std::ssize(listed_); ++input) {
        if (listed_[input].device == tensor.device() && record_.inputs[input].path == path) return input;
    }
    const int64_t input = std::ssize(listed_);
    isWatched = isWatched && probe_.takesSummaries;
    record_.inputs.push_back(
        {std::string(path), tensor.shape().toShape(), nameOf(tensor.dtype()), tensor.device().name(), tensor.bytes()});
    listed_.push_back({tensor.device(), isWatched ? tensor : Tensor()});
    if (isWatched)
        readback_.digest(tensor,
                         [this, input](std::uint64_t digest) { record_.inputs[input].before = Digest{digest}; });
    return input;
}

Pass::NotedMask Pass::noteMask(std::string_view kind, const StepMask& given) {
    const Tensor& runs = given.mask.runs;
    if (const auto known = masks_.find(runs.data()); known != masks_.end()) return known->second;
    const int64_t input = noteInput(maskPath(kind), runs);
    record_.inputs[input].shape = {runs.size(0), runs.size(1), given.mask.keys};
    record_.inputs[input].dtype = "runs";
    MaskRecord contents = readMask(kind, given);
    const int64_t index = std::ranges::find(record_.masks, contents) - record_.masks.begin();
    if (index == std::ssize(record_.masks)) record_.masks.push_back(std::move(contents));
    return masks_[runs.data()] = {input, index};
}

void Pass::noteInputs(const LayerInputs& inputs) {
    if (inputs.positions.values.defined()) noteInput("position_ids", inputs.positions.values);
    for (const auto& [kind, given] : inputs.masks) noteMask(kind, given);
}

void Pass::noteTransfer(const Tensor& tensor, Device to, std::string_view what) {
    if (tensor.device() == to) return;
    addTransfer(record_, {std::string(what), tensor.device().name(), to.name(), tensor.bytes(), layer_});
}

void Pass::transfer(const Tensor& from, const Tensor& to, std::string_view what) {
    ops::transfer(from, to);
    noteTransfer(from, to.device(), what);
}

Tensor Pass::send(const Tensor& tensor, Device device, std::string_view what) {
    if (tensor.device() == device) return tensor;
    Tensor copy = workspace_.take(device, tensor.dtype(), tensor.shape());
    transfer(tensor, copy, what);
    return copy;
}

void Pass::makeRoomFor(size_t layers) {
    constexpr size_t kOrdersOfLayer = 3;  // its output, and a state's two parts
    record_.layers.reserve(layers);
    readback_.makeRoomFor(kOrdersOfLayer * layers + 2);
}

PerShard<Tensor> Pass::beginLayer(const StepInputs& inputs, std::span<const Tensor> hidden) {
    inputs_ = &inputs;
    shards_.clear();
    LayerRecord& record = record_.layers.emplace_back(LayerRecord{.layer = layer_});
    PerShard<Tensor> output;
    for (const Tensor& part : hidden) {
        output.add(keepsOutputs(part) ? workspace_.takeLike(part) : part);
        shards_.push_back(part.device());
        std::vector<int64_t>& taken = record.shards.emplace_back(ShardRecord{part.device().name()}).inputs;
        taken.reserve(3);
        // Not watched: the layers add to it in place.
        taken.push_back(listInput("hidden_states", part, false));
    }
    return output;
}

void Pass::endPart(const Tensor& added) {
    if (!probe_.takesParts) return;
    FloatArray& parts = record_.parts;
    parts.shape = {parts.shape.empty() ? 1 : parts.shape[0] + 1, added.size(0), added.size(1), kProjections + 1};
    readback_.summarize({added, added.size(2)}, [&parts](auto positions) {
        for (const Summary& position : positions) {
            for (const double sum : position.projection) parts.values.push_back(static_cast<float>(sum));
            parts.values.push_back(static_cast<float>(std::sqrt(position.squares)));
        }
    });
}

void Pass::endLayer(const Tensor& output) {
    if (probe_.layerOutput) probe_.layerOutput(layer_, output);
    if (!probe_.takesSummaries) return;
    LayerRecord& record = record_.layers.back();
    record.projection.shape = {output.size(0), output.size(1), kernels::kProjections};
    record.norm.shape = {output.size(0), output.size(1)};
    const Readback::Vectors vectors{output, output.size(2), 1, {}, keepsOutputs(output)};
    readback_.summarize(vectors, [this, index = record_.layers.size() - 1](auto positions) {
        LayerRecord& layer = record_.layers[index];
        layer.projection.values.reserve(positions.size() * kernels::kProjections);
        layer.norm.values.reserve(positions.size());
        for (const Summary& position : positions) {
            for (const double sum : position.projection) layer.projection.values.push_back(static_cast<float>(sum));
            layer.norm.values.push_back(static_cast<float>(std::sqrt(position.squares)));
            layer.nonFinite += position.nonFinite;
        }
    });
}

const Tensor& Pass::positions(size_t shard) {
    const Tensor& given = inputs_->byDevice.at(shards_[shard]).positions.values;
    shardRecord(shard).inputs.push_back(noteInput("position_ids", given));
    return given;
}

const Mask& Pass::mask(size_t shard, std::string_view kind) {
    const auto& masks = inputs_->byDevice.at(shards_[shard]).masks;
    const auto given = masks.find(kind);
    if (given == masks.end()) throw std::logic_error("the step has no " + maskPath(kind));
    const NotedMask noted = noteMask(kind, given->second);
    shardRecord(shard).inputs.push_back(noted.input);
    record_.layers.back().mask = noted.contents;
    return given->second.mask;
}

void Pass::finish() {
    for (size_t input = 0; input < listed_.size(); ++input) {
        if (!listed_[input].watched.defined()) continue;
        readback_.digest(listed_[input].watched,
                         [this, input](std::uint64_t digest) { record_.inputs[input].after = Digest{digest}; });
    }
    readback_.deliver();
}

void addTransfer(StepRecord& record, TransferRecord transfer) {
    auto& transfers = record.transfers;
    const auto [first, last] = std::ranges::equal_range(transfers, transfer.layer, {}, &TransferRecord::layer);
    const auto same = std::find_if(first, last, [&](const TransferRecord& other) {
        return other.what == transfer.what && other.source == transfer.source && other.to == transfer.to;
    });
    if (same != last) {
        same->bytes += transfer.bytes;
    } else {
        transfers.insert(last, std::move(transfer));
    }
}

}  // namespace genscope
