#include <cmath>

#include "core/engine/device/ops.h"
#include "core/engine/model/modules/module.h"
#include "core/engine/model/modules/recurrence.h"

/// Every shard runs the whole recurrence. A plan can split only the projections around it.
namespace genscope {
namespace {

float decayRateOf(float logarithm) {
    return -std::exp(logarithm);
}

/// Cuts consecutive stretches off a tensor's last axis.
class Cutter {
public:
    explicit Cutter(Tensor whole) : whole_(std::move(whole)) {}

    Tensor take(int64_t width) {
        taken_ += width;
        return whole_.narrow(-1, {taken_ - width, taken_});
    }

private:
    Tensor whole_;
    int64_t taken_ = 0;
};

void describeSsm(const char* kind, const SsmSpec& spec, LayerInfo& layer) {
    layer.mask = kRecurrent;
    layer.blocks.push_back({kind,
                            spec.name,
                            {{"heads", spec.heads},
                             {"head_dim", spec.headDim},
                             {"state", spec.state},
                             {"groups", spec.groups},
                             {"kernel", spec.kernel}}});
}

class Mamba : public Module {
public:
    Mamba(const MambaSpec& spec, const Site& site)
        : ssm_(spec.ssm),
          stepRank_(spec.stepRank),
          in_({ssm_.name + ".in_proj", ssm_.width, 2 * ssm_.inner(), ssm_.bias}, site),
          select_({ssm_.name + ".x_proj", ssm_.inner(), stepRank_ + 2 * ssm_.state}, site),
          step_({ssm_.name + ".dt_proj", stepRank_, ssm_.inner(), true}, site),
          out_({ssm_.name + ".out_proj", ssm_.inner(), ssm_.width, ssm_.bias}, site) {
        for (const Device device : site.shards) {
            const Ssm ssm{site.weights.floats(ssm_.name + ".A_log", {ssm_.heads, ssm_.state}, device, decayRateOf)};
            recurrences_.emplace_back(ssm_, ssm_.inner(), ssm, site.weights, device);
        }
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const Sharded projected = fetchWhole(in_(x, pass), pass);
        PerShard<Tensor> convolved;
        PerShard<Tensor> gates;
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            Cutter columns(projected.parts[shard]);
            convolved.add(recurrences_[shard].convolve(columns.take(ssm_.inner()), shard, pass));
            gates.add(columns.take(ssm_.inner()));
        }
        const Sharded selection = fetchWhole(select_(Sharded::replicated(convolved), pass), pass);
        // dt_proj reads the first `stepRank_` columns.
        const Sharded steps = fetchWhole(step_(selection, pass), pass);

        PerShard<Tensor> scanned;
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            Cutter columns(selection.parts[shard]);
            columns.take(stepRank_);
            const ScanInputs inputs{convolved[shard].splitLast(1), steps.parts[shard],
                                    columns.take(ssm_.state).splitLast(ssm_.state),
                                    columns.take(ssm_.state).splitLast(ssm_.state)};
            scanned.add(recurrences_[shard].scan(inputs, shard, pass));
            ops::gate(scanned[shard], gates[shard], Activation::Silu);
        }
        return out_(Sharded::replicated(scanned), pass);
    }

    void describe(LayerInfo& layer) const override { describeSsm("mamba", ssm_, layer); }

private:
    SsmSpec ssm_;
    int64_t stepRank_;
    Linear in_, select_, step_, out_;
    std::vector<Recurrence> recurrences_;
};

class Mamba2 : public Module {
public:
    Mamba2(const Mamba2Spec& spec, const Site& site)
        : ssm_(spec.ssm),
          channels_(ssm_.inner() + 2 * ssm_.groups * ssm_.state),
          in_({ssm_.name + ".in_proj", ssm_.width, ssm_.inner() + channels_ + ssm_.heads, ssm_.bias}, site),
          out_({ssm_.name + ".out_proj", ssm_.inner(), ssm_.width, ssm_.bias}, site),
          norms_(site.norms(spec.gatedNorm)),
          normName_(spec.gatedNorm.name) {
        for (const Device device : site.shards) {
            const Tensor rates = site.weights.floats(ssm_.name + ".A_log", {ssm_.heads}, device, decayRateOf);
            const Ssm ssm{.decayRate = rates.splitLast(1),
                          .stepBias = site.weights.floats(ssm_.name + ".dt_bias", {ssm_.heads}, device),
                          .minStep = spec.minStep,
                          .maxStep = spec.maxStep};
            recurrences_.emplace_back(ssm_, channels_, ssm, site.weights, device);
        }
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const Sharded projected = fetchWhole(in_(x, pass), pass);
        PerShard<Tensor> scanned;
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            Cutter columns(projected.parts[shard]);
            const Tensor gate = columns.take(ssm_.inner());
            Cutter convolved(recurrences_[shard].convolve(columns.take(channels_), shard, pass));
            const ScanInputs inputs{convolved.take(ssm_.inner()).splitLast(ssm_.headDim), columns.take(ssm_.heads),
                                    convolved.take(ssm_.groups * ssm_.state).splitLast(ssm_.state),
                                    convolved.take(ssm_.groups * ssm_.state).splitLast(ssm_.state)};
            const Tensor& y = scanned.add(recurrences_[shard].scan(inputs, shard, pass));
            ops::gate(y, gate, Activation::Silu);
            ops::normalize(y, norms_[shard], y);
            pass.show({normName_, "", y});
        }
        return out_(Sharded::replicated(scanned), pass);
    }

    void describe(LayerInfo& layer) const override { describeSsm("mamba2", ssm_, layer); }

private:
    SsmSpec ssm_;
    int64_t channels_;
    Linear in_, out_;
    std::vector<Norm> norms_;
    std::string normName_;
    std::vector<Recurrence> recurrences_;
};

}  // namespace

std::unique_ptr<Module> makeModule(const MambaSpec& spec, const Site& site) {
    return std::make_unique<Mamba>(spec, site);
}

std::unique_ptr<Module> makeModule(const Mamba2Spec& spec, const Site& site) {
    return std::make_unique<Mamba2>(spec, site);
}

}  // namespace genscope
