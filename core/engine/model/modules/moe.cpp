#include "core/engine/device/ops.h"
#include "core/engine/model/modules/module.h"
#include "core/engine/model/modules/routing.h"

namespace genscope {
namespace {

/// Any style on the experts means that they are spread, each whole on one shard.
bool spreadsExperts(const MoeSpec& spec, const Site& site) {
    bool spreads = false;
    for (const char* module : {"", ".up_proj", ".down_proj", ".0.up_proj", ".0.down_proj"}) {
        spreads |= site.splitOf(spec.name + ".experts" + module, Split::Experts) != Split::None;
    }
    return spreads;
}

class Moe : public Module {
public:
    Moe(const MoeSpec& spec, const Site& site)
        : spec_(spec),
          isSpread_(spreadsExperts(spec, site)),
          router_({spec.name + ".gate", spec.width, std::ssize(spec.experts)},
                  {site.weights, site.placement, {site.shards[0]}}),
          routerBias_(site.weights.values(spec.name + ".gate.e_score_correction_bias", {std::ssize(spec.experts)},
                                          site.shards[0])),
          shared_(makeModule(spec.shared, site)),
          experts_(site.shards.size()) {
        if (spec.toLatent) toLatent_.emplace(*spec.toLatent, site);
        if (spec.fromLatent) fromLatent_.emplace(*spec.fromLatent, site);
        const int64_t count = std::ssize(spec.experts);
        for (size_t shard = 0; shard < site.shards.size(); ++shard) {
            const Range held = isSpread_ ? deal(count, site.shardCount())[shard] : Range{0, count};
            for (int64_t expert = held.begin; expert < held.end; ++expert) {
                experts_[shard][expert] =
                    makeModule(spec.experts[expert], {site.weights, site.placement, {site.shards[shard]}});
            }
        }
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const Routing routing = route(x.parts[0], pass);
        if (pass.isTapped()) pass.show({spec_.name, "routing", sharesOf(routing, x.parts[0]), "row position expert"});
        const Sharded input = toLatent_ ? fetchWhole((*toLatent_)(x, pass), pass) : x;
        PerShard<Tensor> sums;
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            const Tensor& part = input.parts[shard];
            ops::zero(sums.add(pass.workspace().takeLike(part)));
            const Dims flat{part.size(0) * part.size(1), part.size(2)};
            for (const auto& [index, expert] : experts_[shard]) {
                addExpert(*expert, routing.of(index), part.reshaped(flat), sums[shard].reshaped(flat), pass);
            }
        }
        if (isSpread_) allReduce(sums, pass);
        Sharded routed = Sharded::replicated(sums);
        if (fromLatent_) routed = (*fromLatent_)(routed, pass);
        const Sharded shared = fetch(shared_->forward(x, pass), routed.columns, pass);
        show(shared, spec_.shared.name, "", pass);
        for (size_t shard = 0; shard < x.parts.size(); ++shard) ops::add(routed.parts[shard], shared.parts[shard]);
        return routed;
    }

    void describe(LayerInfo& layer) const override {
        layer.blocks.push_back({"moe",
                                spec_.name,
                                {{"experts", std::ssize(spec_.experts)},
                                 {"experts_per_token", spec_.expertsPerToken},
                                 {"width", spec_.experts.front().up.out}}});
    }

private:
    /// The router works in float32 whatever the arithmetic, as a rounded score would change the choice.
    Routing route(const Tensor& x, Pass& pass) const {
        Workspace& workspace = pass.workspace();
        const Tensor precise = workspace.take(x.device(), DType::Float32, x.shape());
        ops::copy(x, precise);
        const Tensor logits = router_(Sharded::lone(precise), pass).parts[0];
        const Tensor onHost = workspace.take({}, DType::Float32, logits.shape());
        ops::transfer(logits, onHost);
        return {std::span(onHost.data<float>(), onHost.count()), routerBias_, spec_, workspace};
    }

    /// How much each position takes of each expert.
    Tensor sharesOf(const Routing& routing, const Tensor& x) const {
        const int64_t count = std::ssize(spec_.experts);
        Tensor shares = Tensor::allocate({}, DType::Float32, x.shape().withLast(count));
        ops::zero(shares);
        for (int64_t expert = 0; expert < count; ++expert) {
            const Assignment work = routing.of(expert);
            for (size_t at = 0; at < work.positions.size(); ++at)
                shares.data<float>()[(work.positions[at] * count) + expert] = work.weights[at];
        }
        return shares;
    }

    static void addExpert(const Module& expert, const Assignment& work, const Tensor& x, const Tensor& sum,
                          Pass& pass) {
        if (work.positions.empty()) return;
        Workspace& workspace = pass.workspace();
        const Workspace::Scope scope(workspace);
        const int64_t count = std::ssize(work.positions);
        const Indices positions{workspace.take(x.device(), DType::Int64, {count}), work.positions};
        const Tensor weights = workspace.take(x.device(), DType::Float32, {count});
        const Tensor picked = workspace.take(x.device(), x.dtype(), {count, x.size(1)});
        ops::write(work.positions, positions.values);
        ops::write(work.weights, weights);
        ops::lookUp(x, positions, picked, "position");
        ops::addToRows(sum, positions, expert.forward(Sharded::lone(picked), pass).parts[0], weights);
    }

    MoeSpec spec_;
    bool isSpread_;
    Linear router_;
    std::vector<float> routerBias_;
    std::unique_ptr<Module> shared_;
    std::vector<std::map<int64_t, std::unique_ptr<Module>>> experts_;  // of each shard
    std::optional<Linear> toLatent_, fromLatent_;
};

}  // namespace

std::unique_ptr<Module> makeModule(const MoeSpec& spec, const Site& site) {
    return std::make_unique<Moe>(spec, site);
}

}  // namespace genscope
