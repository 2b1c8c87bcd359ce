#include "core/engine/model/linear.h"

#include <fmt/format.h>

#include "core/engine/device/ops.h"
#include "core/io/options.h"

namespace genscope {

Split Site::splitOf(const std::string& module, Split usual) const {
    const Split split = placement.splitOf(weights.fullName(module), usual);
    return shards.size() > 1 ? split : Split::None;
}

std::vector<Norm> Site::norms(const NormSpec& spec) const {
    std::vector<Norm> copies;
    copies.reserve(shards.size());
    for (const Device device : shards) copies.push_back(weights.norm(spec, device));
    return copies;
}

Linear::Linear(const LinearSpec& spec, const Shards& shards, Weights& weights, Split split, const Cuts& cuts)
    : name_(spec.name),
      fused_{-1, spec.fusedIndex * spec.out, spec.fusedCount * spec.out},
      split_(split),
      inputs_(shards.size(), {0, spec.in}),
      outputs_(shards.size(), {0, spec.out}) {
    if (split_ == Split::Experts)
        throw InputError(option::kPlan,
                         spec.name + " is given a sharding style for experts, but is not an expert layer");
    if (split_ != Split::None) {
        const int64_t size = split_ == Split::Rows ? spec.in : spec.out;
        if (size < std::ssize(shards)) {
            throw InputError(option::kShards, fmt::format("{} is only {} wide, too narrow to split in {}", spec.name,
                                                          size, shards.size()));
        }
        const std::vector<Range>& parts = split_ == Split::Rows ? cuts.in : cuts.out;
        (split_ == Split::Rows ? inputs_ : outputs_) = parts.empty() ? deal(size, std::ssize(shards)) : parts;
    }
    for (size_t shard = 0; shard < shards.size(); ++shard) {
        const bool addsBias = split_ != Split::Rows || shard == 0;
        matrices_.push_back(weights.matrix(spec, shards[shard], outputs_[shard], inputs_[shard], addsBias));
    }
}

Sharded Linear::operator()(const Sharded& x, Pass& pass, std::source_location line) const {
    const bool isInPlace = std::ranges::equal(x.columns, inputs_);
    const Sharded fetched = isInPlace ? Sharded() : fetch(x, inputs_, pass);
    const Sharded& input = isInPlace ? x : fetched;
    Sharded output{{}, PerShard<Range>(outputs_)};
    for (size_t shard = 0; shard < matrices_.size(); ++shard) {
        const Tensor& part = input.parts[shard];
        output.parts.add(
            pass.workspace().take(part.device(), part.dtype(), part.shape().withLast(outputs_[shard].size())));
        ops::linear(part, matrices_[shard], output.parts[shard]);
    }
    if (split_ == Split::Rows) allReduce(output.parts, pass);
    show(output, name_, "", pass, fused_, line);
    if (split_ == Split::ColumnsGathered) return fetchWhole(output, pass);
    return output;
}

}  // namespace genscope
