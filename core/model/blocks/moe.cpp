#include <cmath>
#include <numeric>

#include "core/device/ops.h"
#include "core/model/blocks/block.h"

namespace genscope {
namespace {

/// The positions that one expert works on, and how much each takes of it.
struct Assignment {
    std::vector<int64_t> positions;
    std::vector<float> weights;
};

std::vector<int64_t> largest(std::span<const float> values, int64_t count) {
    std::vector<int64_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    const auto ranked = [&](int64_t index) { return std::isnan(values[index]) ? HUGE_VALF : values[index]; };
    std::ranges::stable_sort(order, std::greater(), ranked);
    order.resize(std::min(count, std::ssize(order)));
    return order;
}

/// A group is as good as its two best experts.
std::vector<int64_t> chooseExperts(const std::vector<float>& merits, const MoeSpec& spec) {
    const int64_t groupSize = std::ssize(merits) / spec.groups;
    std::vector<float> groupMerits(spec.groups);
    for (int64_t group = 0; group < spec.groups; ++group) {
        const auto members = std::span(merits).subspan(group * groupSize, groupSize);
        for (const int64_t best : largest(members, 2)) groupMerits[group] += members[best];
    }
    std::vector<float> eligible(merits.size(), -HUGE_VALF);
    for (const int64_t group : largest(groupMerits, spec.groupsPerToken)) {
        std::copy_n(merits.begin() + group * groupSize, groupSize, eligible.begin() + group * groupSize);
    }
    return largest(eligible, spec.expertsPerToken);
}

std::vector<Assignment> route(std::span<const float> logits, std::span<const float> bias, const MoeSpec& spec) {
    const int64_t experts = std::ssize(bias);
    std::vector<Assignment> assignments(experts);
    std::vector<float> scores(experts);
    std::vector<float> merits(experts);
    for (int64_t position = 0; position * experts < std::ssize(logits); ++position) {
        for (int64_t expert = 0; expert < experts; ++expert) {
            scores[expert] = 1 / (1 + std::exp(-logits[position * experts + expert]));
            merits[expert] = scores[expert] + bias[expert];
        }
        const std::vector<int64_t> chosen = chooseExperts(merits, spec);
        double total = 1e-20;
        for (const int64_t expert : chosen) total += scores[expert];
        for (const int64_t expert : chosen) {
            assignments[expert].positions.push_back(position);
            assignments[expert].weights.push_back(
                static_cast<float>(scores[expert] * spec.weightScale / (spec.normalizeWeights ? total : 1)));
        }
    }
    return assignments;
}

/// Any style on the experts means that they are spread, each whole on one shard.
bool spreadsExperts(const MoeSpec& spec, const Site& site) {
    bool spreads = false;
    for (const char* module : {"", ".up_proj", ".down_proj", ".0.up_proj", ".0.down_proj"}) {
        spreads |= site.splitOf(spec.name + ".experts" + module, Split::Experts) != Split::None;
    }
    return spreads;
}

class Moe : public Block {
public:
    Moe(const MoeSpec& spec, const Site& site)
        : spec_(spec),
          isSpread_(spreadsExperts(spec, site)),
          router_({spec.name + ".gate", spec.width, std::ssize(spec.experts)},
                  {site.weights, site.placement, {site.shards[0]}}),
          routerBias_(site.weights.floats(spec.name + ".gate.e_score_correction_bias", {std::ssize(spec.experts)},
                                          site.shards[0])),
          shared_(makeBlock(spec.shared, site)),
          experts_(site.shards.size()) {
        if (spec.toLatent) toLatent_.emplace(*spec.toLatent, site);
        if (spec.fromLatent) fromLatent_.emplace(*spec.fromLatent, site);
        const int64_t count = std::ssize(spec.experts);
        for (size_t shard = 0; shard < site.shards.size(); ++shard) {
            const Range held = isSpread_ ? deal(count, site.shardCount())[shard] : Range{0, count};
            for (int64_t expert = held.begin; expert < held.end; ++expert) {
                experts_[shard][expert] =
                    makeBlock(spec.experts[expert], {site.weights, site.placement, {site.shards[shard]}});
            }
        }
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const std::vector<Assignment> assignments = assign(x.parts.front(), pass);
        const Sharded input = toLatent_ ? fetchWhole((*toLatent_)(x, pass), pass) : x;
        std::vector<Tensor> sums;
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            const Tensor& part = input.parts[shard];
            ops::zero(sums.emplace_back(pass.workspace().takeLike(part)));
            const Dims flat{part.size(0) * part.size(1), part.size(2)};
            for (const auto& [index, expert] : experts_[shard]) {
                addExpert(*expert, assignments[index], part.reshaped(flat), sums.back().reshaped(flat), pass);
            }
        }
        if (isSpread_) allReduce(sums, pass);
        Sharded routed = Sharded::replicated(sums);
        if (fromLatent_) routed = (*fromLatent_)(routed, pass);
        const Sharded shared = fetch(shared_->forward(x, pass), routed.columns, pass);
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
    std::vector<Assignment> assign(const Tensor& x, Pass& pass) const {
        const Workspace::Scope scope(pass.workspace());
        const Tensor precise = pass.workspace().take(x.device(), DType::Float32, x.shape());
        ops::copy(x, precise);
        const Tensor logits = router_(Sharded::replicated({precise}), pass).parts.front();
        return route(ops::readFloats(logits), ops::readFloats(routerBias_), spec_);
    }

    static void addExpert(const Block& expert, const Assignment& work, const Tensor& x, const Tensor& sum, Pass& pass) {
        if (work.positions.empty()) return;
        Workspace& workspace = pass.workspace();
        const Workspace::Scope scope(workspace);
        const int64_t count = std::ssize(work.positions);
        const Tensor positions = workspace.take(x.device(), DType::Int64, {count});
        const Tensor weights = workspace.take(x.device(), DType::Float32, {count});
        const Tensor picked = workspace.take(x.device(), x.dtype(), {count, x.size(1)});
        ops::write(work.positions, positions);
        ops::write(work.weights, weights);
        ops::lookUp(x, positions, picked, "position");
        ops::addToRows(sum, positions, expert.forward(Sharded::replicated({picked}), pass).parts.front(), weights);
    }

    MoeSpec spec_;
    bool isSpread_;
    Linear router_;
    Tensor routerBias_;
    std::unique_ptr<Block> shared_;
    std::vector<std::map<int64_t, std::unique_ptr<Block>>> experts_;  // of each shard
    std::optional<Linear> toLatent_, fromLatent_;
};

}  // namespace

std::unique_ptr<Block> makeBlock(const MoeSpec& spec, const Site& site) {
    return std::make_unique<Moe>(spec, site);
}

}  // namespace genscope
