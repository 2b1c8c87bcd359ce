#pragma once

#include "core/engine/model/modules/module.h"

namespace genscope {

/// What goes from layer to layer: [rows, fed, width], of which each shard has a copy.
struct ResidualStream {
    PerShard<Tensor> hidden;
    PerShard<Tensor> normalized;  // for the next module, in the type of the arithmetic
};

/// One entry of the layer table: modules between norms, each added to the residual stream.
class Layer {
public:
    Layer(const LayerSpec& spec, const Site& site);

    const LayerInfo& info() const { return info_; }
    const Shards& shards() const { return shards_; }

    /// Puts `hidden` through the layer's first norm.
    ResidualStream begin(PerShard<Tensor> hidden, DType dtype, Pass& pass) const;

    /// Writes its result to `output`, which may be `stream.hidden`. Each addition is one op with the norm that follows
    /// it, so the last one also begins `next`, if that is given. It must have the same shards.
    void forward(ResidualStream& stream, const PerShard<Tensor>& output, const Layer* next, Pass& pass) const;

private:
    struct Sublayer {
        std::vector<Norm> before;
        std::unique_ptr<Module> module;
        std::vector<Norm> after;
        std::string name, beforeName, afterName;
    };

    Shards shards_;
    std::vector<Sublayer> sublayers_;
    LayerInfo info_;
};

/// Each shard's copy of `hidden`, through its own norm and into `dtype`.
Sharded normalized(std::span<const Tensor> hidden, std::span<const Norm> norms, DType dtype, Pass& pass);

}  // namespace genscope
