#pragma once

#include <memory>

#include "core/engine/model/linear.h"

namespace genscope {

/// Attention, an MLP, a Mamba mixer or a mixture of experts, over all the shards of its layer.
class Module {
public:
    Module() = default;
    virtual ~Module() = default;
    Module(const Module&) = delete;
    Module& operator=(const Module&) = delete;

    /// Takes [rows, fed, width], whole on every shard. The result may be left split.
    virtual Sharded forward(const Sharded& x, Pass& pass) const = 0;

    /// Adds the module to its layer's entry in the layer table.
    virtual void describe(LayerInfo& layer) const = 0;
};

std::unique_ptr<Module> makeModule(const AttentionSpec& spec, const Site& site);
std::unique_ptr<Module> makeModule(const MlpSpec& spec, const Site& site);
std::unique_ptr<Module> makeModule(const MambaSpec& spec, const Site& site);
std::unique_ptr<Module> makeModule(const Mamba2Spec& spec, const Site& site);
std::unique_ptr<Module> makeModule(const MoeSpec& spec, const Site& site);

}  // namespace genscope
