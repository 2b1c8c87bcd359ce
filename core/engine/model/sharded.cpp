#include "core/engine/model/sharded.h"

#include "core/engine/device/ops.h"

namespace genscope {
namespace {

Tensor columnsOf(const Sharded& x, size_t shard, Range wanted) {
    const int64_t first = x.columns[shard].begin;
    return x.parts[shard].narrow(-1, {wanted.begin - first, wanted.end - first});
}

Tensor gather(const Sharded& x, size_t shard, Range wanted, Pass& pass) {
    const Tensor& own = x.parts[shard];
    Tensor all = pass.workspace().take(own.device(), own.dtype(), own.shape().withLast(wanted.size()));
    for (int64_t next = wanted.begin; next < wanted.end;) {
        size_t holder = shard;
        for (size_t other = 0; !x.columns[holder].contains(next); holder = other++) {
            if (other == x.columns.size()) throw std::logic_error("no shard holds a column that is wanted");
        }
        const Range piece{next, std::min(wanted.end, x.columns[holder].end)};
        pass.transfer(columnsOf(x, holder, piece), all.narrow(-1, {next - wanted.begin, piece.end - wanted.begin}),
                      "all-gather");
        next = piece.end;
    }
    return all;
}

}  // namespace

Sharded Sharded::replicated(PerShard<Tensor> parts) {
    PerShard<Range> columns(parts.size(), {0, parts[0].size(-1)});
    return {std::move(parts), std::move(columns)};
}

bool show(const Sharded& x, std::string_view module, std::string_view name, Pass& pass, Piece fused,
          std::source_location line) {
    bool hasChanged = false;
    for (size_t shard = 0; pass.isTapped() && shard < x.parts.size(); ++shard) {
        const Tensor& part = x.parts[shard];
        const int64_t whole = fused.whole > 0 ? fused.whole : x.columns[x.parts.size() - 1].end;
        hasChanged |= pass.show({module, name, part, part.rank() == 3 ? Shown().axes : "token channel",
                                 Piece{-1, fused.first + x.columns[shard].begin, whole}},
                                line);
    }
    return hasChanged;
}

Sharded fetch(const Sharded& x, std::span<const Range> wanted, Pass& pass) {
    Sharded fetched{{}, PerShard(wanted)};
    for (size_t shard = 0; shard < wanted.size(); ++shard) {
        const bool isHeld = x.columns[shard].contains(wanted[shard]);
        fetched.parts.add(isHeld ? columnsOf(x, shard, wanted[shard]) : gather(x, shard, wanted[shard], pass));
    }
    return fetched;
}

Sharded fetchWhole(const Sharded& x, Pass& pass) {
    return fetch(x, PerShard<Range>(x.parts.size(), {0, x.columns[x.parts.size() - 1].end}), pass);
}

void allReduce(std::span<const Tensor> parts, Pass& pass) {
    const Workspace::Scope scope(pass.workspace());
    const Tensor& sum = parts.front();
    for (const Tensor& part : parts.subspan(1)) ops::add(sum, pass.send(part, sum.device(), "all-reduce"));
    for (const Tensor& part : parts.subspan(1)) pass.transfer(sum, part, "all-reduce");
}

}  // namespace genscope
