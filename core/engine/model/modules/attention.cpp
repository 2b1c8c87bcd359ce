#include <fmt/format.h>

#include "core/engine/device/ops.h"
#include "core/engine/model/modules/module.h"
#include "core/io/options.h"

namespace genscope {
namespace {

/// Each shard's columns of the query projection: whole heads.
std::vector<Range> queryColumns(const AttentionSpec& spec, const Site& site) {
    const bool isSplit = site.splitOf(spec.query.name, Split::Columns) == Split::Columns;
    if (!isSplit) return {};
    if (spec.heads % site.shardCount() != 0) {
        throw InputError(option::kShards, fmt::format("the model's {} attention heads do not divide among {} devices",
                                                      spec.heads, site.shardCount()));
    }
    return deal(spec.heads, site.shardCount(), spec.headDim);
}

/// The KV heads that each shard's queries read. With fewer KV heads than shards, several shards hold the same one.
std::vector<Range> columnsReadBy(std::vector<Range> queries, const AttentionSpec& spec) {
    const int64_t groupWidth = spec.heads / spec.kvHeads * spec.headDim;
    for (Range& columns : queries) {
        columns = {columns.begin / groupWidth * spec.headDim, ((columns.end - 1) / groupWidth + 1) * spec.headDim};
    }
    return queries;
}

class Attention : public Module {
public:
    Attention(const AttentionSpec& spec, const Site& site)
        : spec_(spec),
          queryColumns_(queryColumns(spec, site)),
          kvColumns_(columnsReadBy(queryColumns_, spec)),
          query_(spec.query, site, Split::Columns, {.out = queryColumns_}),
          key_(spec.key, site, Split::Columns, {.out = kvColumns_}),
          value_(spec.value, site, Split::Columns, {.out = kvColumns_}),
          output_(spec.output, site, Split::Rows, {.in = queryColumns_}) {
        if (kvColumns_.empty() || !key_.leavesOutputSplit()) kvColumns_.assign(site.shards.size(), {0, spec.key.out});
        if (spec.queryNorm) queryNorms_ = site.norms(*spec.queryNorm);
        if (spec.keyNorm) keyNorms_ = site.norms(*spec.keyNorm);
        if (!spec.rope) return;
        for (const Device device : site.shards) {
            const Dims shape{spec.rope->axes, spec.headDim / 2};
            rotations_.push_back({site.weights.constant(spec.rope->frequencies, shape, device), spec.rope->scale});
        }
    }

    Sharded forward(const Sharded& x, Pass& pass) const override {
        const Sharded queries = query_(x, pass);
        const Sharded keys = fetch(key_(x, pass), kvColumns_, pass);
        const Sharded values = fetch(value_(x, pass), kvColumns_, pass);
        Sharded mixed{{}, queries.columns};
        for (size_t shard = 0; shard < x.parts.size(); ++shard) {
            // [rows, fed, heads, head_dim]
            const Tensor q = queries.parts[shard].splitLast(spec_.headDim);
            Tensor k = keys.parts[shard].splitLast(spec_.headDim);
            Tensor v = values.parts[shard].splitLast(spec_.headDim);
            const Mask& mask = pass.mask(shard, maskKind());
            const Piece ownHeads{1, queries.columns[shard].begin / spec_.headDim, spec_.heads};
            const Piece ownKvHeads{1, keys.columns[shard].begin / spec_.headDim, spec_.kvHeads};
            if (spec_.queryNorm) normalize(q, queryNorms_[shard], spec_.queryNorm->name, ownHeads, pass);
            if (spec_.keyNorm) normalize(k, keyNorms_[shard], spec_.keyNorm->name, ownKvHeads, pass);

            KvCache& cache = pass.cache().keysAndValues(pass.layer(), static_cast<int64_t>(shard), spec_.window);
            if (const auto slots = rotations_.empty() ? std::nullopt : cache.slotsFor(k, pass.slots())) {
                ops::rotateAndStore(q, k, v, pass.positions(shard), rotations_[shard], *slots);
                k = slots->keys.transposed(1, 2);
                v = slots->values.transposed(1, 2);
            } else if (!rotations_.empty()) {
                ops::rotate(q, k, pass.positions(shard), rotations_[shard]);
            }
            const KeysAndValues seen =
                cache.extend(k, v, pass.slots(), pass.workspace(), pass.shardRecord(shard).kv.emplace());
            const int64_t group = spec_.heads / spec_.kvHeads;
            const HeadMap heads{(queries.columns[shard].begin - keys.columns[shard].begin * group) / spec_.headDim,
                                group};
            if (pass.isTapped()) {
                const int64_t oldest = pass.maskRecord().firstKey;
                pass.show({spec_.name, "queries", q.transposed(1, 2), "row head position channel", ownHeads});
                pass.show({spec_.name, "keys", seen.keys, "row head slot channel", ownKvHeads, oldest});
                pass.show({spec_.name, "values", seen.values, "row head slot channel", ownKvHeads, oldest});
            }
            if (const auto& look = pass.probe().attention)
                look({pass.layer(), ownHeads.first, q, seen.keys, pass.maskRecord(), heads, spec_.scale});
            const Tensor& out = mixed.parts.add(pass.workspace().takeLike(queries.parts[shard]));
            ops::attend(q, seen.keys, seen.values, mask, heads, spec_.scale, out.splitLast(spec_.headDim));
        }
        show(mixed, spec_.name, kHeadOutputs, pass);
        return output_(mixed, pass);
    }

    void describe(LayerInfo& layer) const override {
        layer.mask = maskKind();
        layer.window = spec_.window;
        layer.blocks.push_back({"attention",
                                spec_.name,
                                {{"heads", spec_.heads}, {"kv_heads", spec_.kvHeads}, {"head_dim", spec_.headDim}}});
    }

private:
    /// In place, of [rows, fed, heads, head_dim].
    void normalize(const Tensor& x, const Norm& norm, std::string_view name, Piece heads, Pass& pass) const {
        ops::normalize(x, norm, x);
        if (spec_.normsByHead) {
            pass.show({name, "", x.transposed(1, 2), "row head position channel", heads});
        } else {
            pass.show({name, "", x, "row position head channel", {2, heads.first, heads.whole}});
        }
    }

    const char* maskKind() const { return spec_.window ? kSlidingAttention : kFullAttention; }

    AttentionSpec spec_;
    std::vector<Range> queryColumns_;
    std::vector<Range> kvColumns_;
    Linear query_, key_, value_, output_;
    std::vector<Norm> queryNorms_, keyNorms_;
    std::vector<Rotation> rotations_;
};

}  // namespace

std::unique_ptr<Module> makeModule(const AttentionSpec& spec, const Site& site) {
    return std::make_unique<Attention>(spec, site);
}

}  // namespace genscope
