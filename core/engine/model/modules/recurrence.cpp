#include "core/engine/model/modules/recurrence.h"

#include <cmath>

#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"

namespace genscope {
namespace {

RecurrentCache& cacheOf(Pass& pass, size_t shard) {
    return pass.cache().recurrent(pass.layer(), static_cast<int64_t>(shard));
}

std::vector<int64_t> hiddenPerRow(const MaskRecord& mask) {
    std::vector<int64_t> hidden(mask.rows, mask.keys);
    for (int64_t row = 0; row < mask.rows; ++row) {
        for (const Range run : runsOf(mask, row, 0)) hidden[row] -= run.size();
    }
    return hidden;
}

StateRecord describe(const RecurrentState& state, const MaskRecord& mask) {
    return {.dtype = nameOf(state.ssm.dtype()),
            .shape = state.ssm.shape().toShape(),
            .convShape = state.window.shape().toShape(),
            .length = mask.keys,
            .padding = hiddenPerRow(mask),
            .bytes = state.ssm.bytes() + state.window.bytes()};
}

/// Finds a shard's record again when its summaries are delivered.
class StatePlace {
public:
    StatePlace(Pass& pass, size_t shard)
        : step_(&pass.record()), layer_(static_cast<int>(step_->layers.size()) - 1), shard_(static_cast<int>(shard)) {}

    StateRecord& record() const { return step_->layers[layer_].shards[shard_].state.value(); }

private:
    StepRecord* step_;
    int layer_, shard_;  // small, so that a receiver needs no allocation
};

/// A row's digest is the sum of those of its window and of its heads.
void addDigests(std::span<const Summary> parts, StateRecord& record) {
    const auto add = [](Digest& digest, std::uint64_t term) {
        digest = Digest{static_cast<std::uint64_t>(digest) + term};
    };
    const size_t rows = record.shape[0];
    record.before.resize(rows);
    record.after.resize(rows);
    for (size_t part = 0; part < parts.size(); ++part) {
        add(record.before[part * rows / parts.size()], parts[part].previousDigest);
        add(record.after[part * rows / parts.size()], parts[part].digest);
    }
}

void addFigures(std::span<const Summary> heads, StateRecord& record) {
    record.norm.shape = record.change.shape = {record.shape[0], std::ssize(heads) / record.shape[0]};
    record.norm.values.resize(heads.size());
    record.change.values.resize(heads.size());
    for (size_t head = 0; head < heads.size(); ++head) {
        record.norm.values[head] = static_cast<float>(std::sqrt(heads[head].squares));
        record.change.values[head] = static_cast<float>(std::sqrt(heads[head].changeSquares));
    }
}

/// In `bands` for each row.
template <typename Receiver>
void summarizeChange(const Tensor& before, const Tensor& after, int64_t bands, Pass& pass, Receiver receiver) {
    if (!pass.probe().takesSummaries || after.count() == 0) return;
    pass.readback().summarize({after, after.count() / (after.size(0) * bands), bands, before, true}, receiver);
}

}  // namespace

Recurrence::Recurrence(const SsmSpec& spec, int64_t channels, Ssm ssm, Weights& weights, Device device)
    : spec_(spec), ssm_(std::move(ssm)) {
    convolution_.weight = weights.floats(spec.name + ".conv1d.weight", {channels, 1, spec.kernel}, device)
                              .reshaped({channels, spec.kernel});
    if (spec.convolutionBias) convolution_.bias = weights.floats(spec.name + ".conv1d.bias", {channels}, device);
    ssm_.skip = weights.floats(spec.name + ".D", {spec.heads}, device);
}

int64_t Recurrence::bandsOf(const SsmSpec& spec) {
    constexpr int64_t kMaxBands = 64;
    int64_t bands = spec.headDim == 1 ? std::min(spec.heads, kMaxBands) : spec.heads;
    while (spec.heads % bands != 0) --bands;
    return bands;
}

Tensor Recurrence::convolve(const Tensor& x, size_t shard, Pass& pass) const {
    const int64_t rows = x.size(0);
    const Mask& mask = pass.mask(shard, kRecurrent);
    RecurrentCache& cache = cacheOf(pass, shard);
    cache.begin(x.device(), x.dtype(), {rows, spec_.kernel - 1, x.size(2)},
                {rows, spec_.heads, spec_.headDim, spec_.state});
    const RecurrentState& state = cache.before();
    pass.shardRecord(shard).state = describe(state, pass.maskRecord());

    Tensor out = pass.workspace().takeLike(x);
    ops::zeroPadding(x, mask);
    ops::convolve(x, convolution_, state.window, cache.after().window, out);
    const auto addWindow = [place = StatePlace(pass, shard)](std::span<const Summary> parts) {
        addDigests(parts, place.record());
    };
    summarizeChange(cache.stepStart().window, cache.after().window, 1, pass, addWindow);
    ops::activate(out, spec_.activation);
    // Again, because of the convolution's bias.
    ops::zeroPadding(out, mask);
    pass.show({spec_.name, "convolution", cache.after().window.transposed(1, 2), "row channel tap"});
    pass.show({spec_.name, "convolved", out});
    return out;
}

Tensor Recurrence::scan(const ScanInputs& inputs, size_t shard, Pass& pass) const {
    const Tensor& x = inputs.x;
    const RecurrentCache& cache = cacheOf(pass, shard);
    Tensor out = pass.workspace().take(x.device(), x.dtype(), {x.size(0), x.size(1), spec_.inner()});
    const auto addHeads = [place = StatePlace(pass, shard)](std::span<const Summary> heads) {
        addFigures(heads, place.record());
        addDigests(heads, place.record());
    };
    const Tensor& before = cache.before().ssm;
    const auto advance = [&](Summary* summaries) {
        ops::scan(inputs, ssm_, before, cache.after().ssm, out.splitLast(spec_.headDim), summaries);
    };
    const bool isOnCpu = !x.device().isCuda && !cuda::serves(x.device());
    const bool isWholeStep = cache.stepStart().ssm.data() == before.data();
    if (pass.probe().takesSummaries && isOnCpu && isWholeStep && bandsOf(spec_) == spec_.heads) {
        pass.readback().summarizeIn(advance, x.device(), x.size(0) * spec_.heads, addHeads);
    } else {
        advance(nullptr);
        summarizeChange(cache.stepStart().ssm, cache.after().ssm, bandsOf(spec_), pass, addHeads);
    }
    pass.show({spec_.name, "step_sizes", inputs.step, "row position head"});
    pass.show({spec_.name, "state", cache.after().ssm, "row head channel state"});
    pass.show({spec_.name, "scanned", out});
    return out;
}

}  // namespace genscope
