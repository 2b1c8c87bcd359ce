#include "core/engine/device/ops.h"
#include "core/engine/model/modules/module.h"

namespace genscope {
namespace {

class Mlp : public Module {
public:
    Mlp(const MlpSpec& spec, const Site& site)
        : spec_(spec), up_(spec.up, site, Split::Columns), down_(spec.down, site, Split::Rows) {
        if (spec.gate) gate_.emplace(*spec.gate, site, Split::Columns);
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const Sharded opened = gate_ ? (*gate_)(x, pass) : Sharded();
        if (gate_ && pass.isTapped()) showActivated(opened, pass);
        const Sharded inner = up_(x, pass);
        if (gate_) {
            const Sharded gate = fetch(opened, inner.columns, pass);
            for (size_t shard = 0; shard < x.parts.size(); ++shard) {
                ops::gate(inner.parts[shard], gate.parts[shard], spec_.activation);
            }
            show(inner, spec_.name, "mul", pass);
        } else {
            for (const Tensor& part : inner.parts) ops::activate(part, spec_.activation);
            show(inner, activationName_, "", pass);
        }
        return down_(inner, pass);
    }

    void describe(LayerInfo& layer) const override {
        layer.blocks.push_back({"mlp", spec_.name, {{"width", spec_.up.out}}});
    }

private:
    /// The pass itself activates and multiplies in one op.
    void showActivated(const Sharded& gate, Pass& pass) const {
        for (size_t shard = 0; shard < gate.parts.size(); ++shard) {
            const Tensor copy = ops::clone(gate.parts[shard]);
            ops::activate(copy, spec_.activation);
            const Piece columns{-1, gate.columns[shard].begin, spec_.up.out};
            pass.show({.module = activationName_, .tensor = copy, .piece = columns, .isCopy = true});
        }
    }

    MlpSpec spec_;
    std::string activationName_ = spec_.name + "." + spec_.activationModule;
    Linear up_, down_;
    std::optional<Linear> gate_;
};

}  // namespace

std::unique_ptr<Module> makeModule(const MlpSpec& spec, const Site& site) {
    return std::make_unique<Mlp>(spec, site);
}

}  // namespace genscope
