#include "core/engine/model/layer.h"

#include "core/engine/device/ops.h"

namespace genscope {

Layer::Layer(const LayerSpec& spec, const Site& site) : shards_(site.shards), info_{.name = spec.name} {
    for (const SublayerSpec& sublayer : spec.sublayers) {
        sublayers_.push_back({site.norms(sublayer.before),
                              std::visit([&](const auto& module) { return makeModule(module, site); }, sublayer.module),
                              sublayer.after ? site.norms(*sublayer.after) : std::vector<Norm>()});
        Sublayer& added = sublayers_.back();
        added.module->describe(info_);
        added.name = info_.blocks.back().name;
        added.beforeName = sublayer.before.name;
        if (sublayer.after) added.afterName = sublayer.after->name;
    }
    info_.weights = site.weights.takeHoldings();
}

ResidualStream Layer::begin(PerShard<Tensor> hidden, DType dtype, Pass& pass) const {
    Sharded first = normalized(hidden, sublayers_.front().before, dtype, pass);
    return {std::move(hidden), std::move(first.parts)};
}

void Layer::forward(ResidualStream& stream, const PerShard<Tensor>& output, const Layer* next, Pass& pass) const {
    if (pass.isTapped()) show(Sharded::replicated(stream.hidden), info_.name, "input", pass);
    for (const Sublayer& sublayer : sublayers_) {
        const Workspace::Scope scope(pass.workspace());
        const Sharded input = Sharded::replicated(stream.normalized);
        show(input, sublayer.beforeName, "", pass);
        Sharded update = fetchWhole(sublayer.module->forward(input, pass), pass);
        show(update, sublayer.name, "", pass);
        pass.endPart(update.parts[0]);
        if (!sublayer.after.empty()) {
            update = normalized(update.parts, sublayer.after, stream.normalized[0].dtype(), pass);
            show(update, sublayer.afterName, "", pass);
        }
        const Sublayer* following = &sublayer != &sublayers_.back() ? &sublayer + 1
                                    : next != nullptr               ? next->sublayers_.data()
                                                                    : nullptr;
        for (size_t shard = 0; shard < output.size(); ++shard) {
            if (following != nullptr) {
                ops::addAndNormalize(stream.hidden[shard], update.parts[shard], output[shard], following->before[shard],
                                     stream.normalized[shard]);
            } else {
                ops::copy(stream.hidden[shard], output[shard]);
                ops::add(output[shard], update.parts[shard]);
            }
        }
        stream.hidden = output;
        if (!pass.isTapped()) continue;
        const bool isLast = &sublayer == &sublayers_.back();
        const bool wasChanged = show(Sharded::replicated(output), info_.name, isLast ? "" : "add", pass);
        for (size_t shard = 0; wasChanged && following != nullptr && shard < output.size(); ++shard)
            ops::normalize(output[shard], following->before[shard], stream.normalized[shard]);
    }
}

Sharded normalized(std::span<const Tensor> hidden, std::span<const Norm> norms, DType dtype, Pass& pass) {
    PerShard<Tensor> parts;
    for (size_t shard = 0; shard < norms.size(); ++shard) {
        parts.add(pass.workspace().take(hidden[shard].device(), dtype, hidden[shard].shape()));
        ops::normalize(hidden[shard], norms[shard], parts[shard]);
    }
    return Sharded::replicated(std::move(parts));
}

}  // namespace genscope
