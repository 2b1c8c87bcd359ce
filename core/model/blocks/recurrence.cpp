#include "core/model/blocks/recurrence.h"

#include <cmath>

#include "core/device/ops.h"
#include "core/device/summaries.h"

namespace genscope {
namespace {

RecurrentCache& cacheOf(Pass& pass, size_t shard) {
    return pass.cache().recurrent(pass.layer(), static_cast<int64_t>(shard));
}

std::vector<int64_t> hiddenPerRow(const MaskRecord& mask) {
    std::vector<int64_t> hidden(mask.rows, mask.keys);
    for (int64_t row = 0; row < mask.rows; ++row) {
        for (const Range run : mask.runsOf(row, 0)) hidden[row] -= run.size();
    }
    return hidden;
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
    pass.shardRecord(shard).state = StateRecord{.dtype = nameOf(state.ssm.dtype()),
                                                .shape = state.ssm.shape().toShape(),
                                                .convolutionShape = state.window.shape().toShape(),
                                                .length = mask.keys,
                                                .padding = hiddenPerRow(pass.maskRecord()),
                                                .bytes = state.ssm.bytes() + state.window.bytes()};

    Tensor out = pass.workspace().takeLike(x);
    ops::zeroPadding(x, mask);
    ops::convolve(x, convolution_, state.window, cache.after().window, out);
    ops::activate(out, spec_.activation);
    // Again, because of the convolution's bias.
    ops::zeroPadding(out, mask);
    return out;
}

Tensor Recurrence::scan(const ScanInputs& inputs, size_t shard, Pass& pass) const {
    const Tensor& x = inputs.x;
    const RecurrentCache& cache = cacheOf(pass, shard);
    Tensor out = pass.workspace().take(x.device(), x.dtype(), {x.size(0), x.size(1), spec_.inner()});
    ops::scan(inputs, ssm_, cache.before().ssm, cache.after().ssm, out.splitLast(spec_.headDim));
    summarizeState(cache, shard, pass);
    return out;
}

void Recurrence::summarizeState(const RecurrentCache& cache, size_t shard, Pass& pass) const {
    const RecurrentState& before = cache.before();
    const RecurrentState& after = cache.after();
    const int64_t rows = after.ssm.size(0);
    const int64_t bands = bandsOf(spec_);
    const auto recordOf = [&step = pass.record(), layer = pass.record().layers.size() - 1, shard]() -> StateRecord& {
        return step.layers[layer].shards[shard].state.value();
    };
    const auto addDigests = [=](std::span<const Summary> parts) {
        const auto add = [](Digest& digest, std::uint64_t term) {
            digest = Digest{static_cast<std::uint64_t>(digest) + term};
        };
        StateRecord& record = recordOf();
        record.before.resize(rows);
        record.after.resize(rows);
        for (size_t part = 0; part < parts.size(); ++part) {
            add(record.before[part * rows / parts.size()], parts[part].previousDigest);
            add(record.after[part * rows / parts.size()], parts[part].digest);
        }
    };
    pass.summaries().add(after.ssm, after.ssm.count() / (rows * bands), bands, before.ssm, [=](auto heads) {
        StateRecord& record = recordOf();
        record.norm.shape = record.change.shape = {rows, bands};
        for (const Summary& head : heads) {
            record.norm.values.push_back(static_cast<float>(std::sqrt(head.squares)));
            record.change.values.push_back(static_cast<float>(std::sqrt(head.changeSquares)));
        }
        addDigests(heads);
    });
    if (after.window.count() > 0)
        pass.summaries().add(after.window, after.window.count() / rows, 1, before.window, addDigests);
}

}  // namespace genscope
