#include "core/engine/model/decoder.h"

#include <cmath>

#include "core/engine/device/ops.h"

namespace genscope {
namespace {

/// Each of `shards` gets the hidden states, from the shard of the same rank where there is one.
PerShard<Tensor> handOver(std::span<const Tensor> hidden, const Shards& shards, Pass& pass) {
    PerShard<Tensor> copies;
    for (size_t shard = 0; shard < shards.size(); ++shard) {
        copies.add(pass.send(hidden[shard < hidden.size() ? shard : 0], shards[shard], "hidden_states"));
    }
    return copies;
}

}  // namespace

Decoder::Decoder(const Architecture& architecture, Weights& weights, Placement& placement, DType dtype, ModelInfo& info)
    : host_(placement.host()),
      dtype_(dtype),
      residualType_(architecture.residualInFloat32 ? DType::Float32 : dtype),
      embeddingScale_(architecture.embeddingScale),
      logitCap_(architecture.logitCap),
      tokenTableName_(architecture.embedding),
      positionTableName_(architecture.learnedPositions.value_or("")),
      finalNormName_(architecture.finalNorm.name) {
    const int64_t count = std::ssize(architecture.layers);
    const Device first = placement.devices().front();
    tokenTable_ = weights.table(architecture.embedding, architecture.vocabulary, architecture.width, first);
    if (architecture.learnedPositions) {
        positionTable_ =
            weights.table(*architecture.learnedPositions, architecture.context.value(), architecture.width, first);
    }
    info.embeddingWeights = weights.takeHoldings();
    info.layers.clear();
    for (int64_t layer = 0; layer < count; ++layer) {
        layers_.emplace_back(architecture.layers[layer], Site{weights, placement, placement.shardsOf(layer, count)});
        info.layers.push_back(layers_.back().info());
    }
    buildHead(architecture, {weights, placement, layers_.back().shards()});
    info.headWeights = weights.takeHoldings();
}

void Decoder::buildHead(const Architecture& architecture, Site site) {
    const Split split = site.splitOf("lm_head", Split::None);
    if (split == Split::None) site.shards.resize(1);
    const bool usesEmbedding = architecture.tied && !site.weights.has("lm_head.weight");
    finalNorms_ = site.norms(architecture.finalNorm);
    head_.emplace(
        LinearSpec{usesEmbedding ? architecture.embedding : "lm_head", architecture.width, architecture.vocabulary},
        site.shards, site.weights, split);
    head_->setName(kHeadModule);
}

Tensor Decoder::lookUpTokens(const Indices& ids, Workspace& workspace) const {
    const Dims shape{ids.values.size(0), ids.values.size(1), tokenTable_.size(1)};
    Tensor hidden = workspace.take(tokenTable_.device(), residualType_, shape);
    ops::lookUp(tokenTable_, ids, hidden, "token");
    if (embeddingScale_ != 1) ops::scale(hidden, embeddingScale_);
    return hidden;
}

Tensor Decoder::lookUpTokens(std::span<const int64_t> ids, Workspace& workspace) const {
    const Indices given{workspace.take(tokenTable_.device(), DType::Int64, {1, std::ssize(ids)}), ids};
    ops::write(ids, given.values);
    return lookUpTokens(given, workspace);
}

Tensor Decoder::embed(const StepInputs& inputs, Pass& pass) const {
    pass.noteInput("input_ids", inputs.ids.values);
    pass.show({"", "input_ids", inputs.ids.values, "row position"});
    Tensor hidden = lookUpTokens(inputs.ids, pass.workspace());
    pass.show({tokenTableName_, "", hidden});
    const Workspace::Scope scope(pass.workspace());
    if (inputs.embeddings.defined()) {
        pass.noteInput("inputs_embeds", inputs.embeddings);
        const Tensor flat = hidden.reshaped({inputs.ids.values.count(), hidden.size(2)});
        int64_t done = 0;
        for (const Range run : toRuns(inputs.embeddingPlaces)) {
            ops::copy(inputs.embeddings.narrow(0, {done, done + run.size()}), flat.narrow(0, run));
            done += run.size();
        }
        pass.show({"", "inputs_embeds", hidden});
    }
    if (positionTable_.defined()) {
        const Indices& positions = inputs.byDevice.at(hidden.device()).positions;
        pass.noteInput("position_ids", positions.values);
        const Tensor learned = pass.workspace().takeLike(hidden);
        ops::lookUp(positionTable_, positions, learned, "position");
        pass.show({positionTableName_, "", learned});
        ops::add(hidden, learned);
    }
    return hidden;
}

Sharded Decoder::normalizeLast(std::span<const Tensor> hidden, Pass& pass) const {
    const Range end{hidden[0].size(1) - 1, hidden[0].size(1)};
    PerShard<Tensor> last;
    for (const Tensor& part : hidden) last.add(part.narrow(1, end));
    Sharded result = normalized(last, finalNorms_, dtype_, pass);
    if (!pass.isTapped()) return result;
    // The head needs only the last position, but the norm's output is that of them all.
    const Sharded all = normalized(hidden, finalNorms_, dtype_, pass);
    show(all, finalNormName_, "", pass);
    show(all, "", "", pass);
    for (size_t shard = 0; shard < all.parts.size(); ++shard)
        ops::copy(all.parts[shard].narrow(1, end), result.parts[shard]);
    return result;
}

void Decoder::predict(std::span<const Tensor> hidden, Pass& pass, std::vector<float>& logits) const {
    const Tensor scores = fetchWhole((*head_)(normalizeLast(hidden, pass), pass), pass).parts[0];
    if (logitCap_) {
        ops::scale(scores, 1 / *logitCap_);
        ops::activate(scores, Activation::Tanh);
        ops::scale(scores, *logitCap_);
    }
    pass.show({kHeadModule, "logits", scores, "row position token"});
    pass.noteTransfer(scores, host_, "logits");
    pass.readback().readFloats(scores, [&logits](auto values) { logits.assign(values.begin(), values.end()); });
}

void Decoder::forward(const StepInputs& inputs, Pass& pass, std::vector<float>* logits,
                      const Progress& progress) const {
    pass.moveTo(-1);
    pass.makeRoomFor(layers_.size());
    ResidualStream stream{{1, embed(inputs, pass)}};
    if (const auto given = inputs.byDevice.find(firstDevice()); pass.isTapped() && given != inputs.byDevice.end()) {
        const Tensor& positions = given->second.positions.values;
        if (positions.defined())
            pass.show({"", "position_ids", positions, positions.rank() == 3 ? "axis row position" : "row position"});
    }
    for (size_t index = 0; index < layers_.size(); ++index) {
        report(progress, static_cast<double>(index), static_cast<double>(layers_.size()));
        const Layer& layer = layers_[index];
        const auto sharesShards = [&](size_t other) {
            return other < layers_.size() && layers_[other].shards() == layer.shards();
        };
        pass.moveTo(static_cast<int64_t>(index));
        if (index == 0 || !sharesShards(index - 1))
            stream = layer.begin(handOver(stream.hidden, layer.shards(), pass), dtype_, pass);
        const PerShard<Tensor> output = pass.beginLayer(inputs, stream.hidden);
        layer.forward(stream, output, sharesShards(index + 1) ? &layers_[index + 1] : nullptr, pass);
        pass.endLayer(output[0]);
    }
    pass.moveTo(std::ssize(layers_));
    if (logits != nullptr) predict(stream.hidden, pass, *logits);
}

std::vector<float> Decoder::logitsOf(const Tensor& hidden) const {
    Cache cache(CacheKind::None);
    Workspace workspace;
    StepRecord unused;
    Pass pass(cache, workspace, unused);
    std::vector<float> logits;
    predict(handOver({&hidden, 1}, layers_.back().shards(), pass), pass, logits);
    pass.finish();
    return logits;
}

FloatArray Decoder::embeddingsOf(std::span<const int64_t> ids) const {
    Workspace workspace;
    return {{std::ssize(ids), tokenTable_.size(1)}, ops::readFloats(lookUpTokens(ids, workspace))};
}

double Decoder::usualEmbeddingNorm() const {
    constexpr int64_t kSample = 255;
    std::vector<int64_t> sample;
    for (const Range stretch : deal(tokenTable_.size(0), kSample)) sample.push_back(stretch.begin);
    Workspace workspace;
    Readback readback(workspace);
    std::vector<double> norms;
    readback.summarize({lookUpTokens(sample, workspace), tokenTable_.size(1)}, [&](auto rows) {
        for (const Summary& row : rows) {
            if (row.nonFinite == 0) norms.push_back(std::sqrt(row.squares));
        }
    });
    readback.deliver();
    std::ranges::sort(norms);
    return norms.empty() ? 0 : norms[norms.size() / 2];
}

}  // namespace genscope
