#pragma once

#include "core/engine/model/pass.h"
#include "core/engine/model/per_shard.h"

namespace genscope {

/// A tensor [..., width] of which each shard holds some columns. Shards may hold the same ones, or all.
struct Sharded {
    PerShard<Tensor> parts;
    PerShard<Range> columns;

    /// Each part is the whole tensor.
    static Sharded replicated(PerShard<Tensor> parts);
    static Sharded lone(const Tensor& whole) { return replicated({1, whole}); }
};

/// Hands each part to the pass's tap, as the output of `module` or as what it calls `name`. Returns whether that has
/// changed any. A `fused` piece says where these columns lie in a wider output.
bool show(const Sharded& x, std::string_view module, std::string_view name, Pass& pass, Piece fused = {},
          std::source_location line = std::source_location::current());

/// Gives each shard the columns that it wants, from the other shards where it lacks them.
Sharded fetch(const Sharded& x, std::span<const Range> wanted, Pass& pass);
Sharded fetchWhole(const Sharded& x, Pass& pass);

/// Replaces each part with the sum of all. The sum is taken once, so the shards agree to the bit.
void allReduce(std::span<const Tensor> parts, Pass& pass);

}  // namespace genscope
