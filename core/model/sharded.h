#pragma once

#include "core/model/pass.h"

namespace genscope {

/// A tensor [..., width] of which each shard holds some columns. Shards may hold the same ones, or all.
struct Sharded {
    std::vector<Tensor> parts;
    std::vector<Range> columns;

    /// Each part is the whole tensor.
    static Sharded replicated(std::vector<Tensor> parts);
};

/// Gives each shard the columns that it wants, from the other shards where it lacks them.
Sharded fetch(const Sharded& x, const std::vector<Range>& wanted, Pass& pass);
Sharded fetchWhole(const Sharded& x, Pass& pass);

/// Replaces each part with the sum of all. The sum is taken once, so the shards agree to the bit.
void allReduce(const std::vector<Tensor>& parts, Pass& pass);

}  // namespace genscope
