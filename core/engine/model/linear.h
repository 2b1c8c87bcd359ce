#pragma once

#include "core/engine/model/placement.h"
#include "core/engine/model/sharded.h"
#include "core/engine/model/weights.h"

namespace genscope {

/// What a module is built from, and where.
struct Site {
    Weights& weights;
    Placement& placement;
    Shards shards;

    int64_t shardCount() const { return std::ssize(shards); }
    Split splitOf(const std::string& module, Split usual) const;
    /// One copy for each shard.
    std::vector<Norm> norms(const NormSpec& spec) const;
};

/// Where a weight is cut, if the plan splits it that way. It is cut evenly where these are empty.
struct Cuts {
    std::vector<Range> out;
    std::vector<Range> in;
};

/// A linear layer, split over shards as the plan says.
class Linear {
public:
    Linear(const LinearSpec& spec, const Shards& shards, Weights& weights, Split split, const Cuts& cuts = {});
    /// Asks the plan, by the layer's name.
    Linear(const LinearSpec& spec, const Site& site, Split usual = Split::None, const Cuts& cuts = {})
        : Linear(spec, site.shards, site.weights, site.splitOf(spec.name, usual), cuts) {}

    Sharded operator()(const Sharded& x, Pass& pass, std::source_location line = std::source_location::current()) const;

    /// For a head that has the embedding's weights.
    void setName(std::string_view name) { name_ = name; }

    /// Whether each shard ends up with only its own columns.
    bool leavesOutputSplit() const { return split_ == Split::Columns; }

private:
    std::string name_;
    Piece fused_;
    Split split_;
    std::vector<Range> inputs_;
    std::vector<Range> outputs_;
    std::vector<Matrix> matrices_;
};

}  // namespace genscope
