#pragma once

#include "core/engine/model/layer.h"

namespace genscope {

/// The forward pass: embedding, layers and head, on their devices. It keeps nothing between calls.
class Decoder {
public:
    /// Fills in `info`'s layer table and holdings.
    Decoder(const Architecture& architecture, Weights& weights, Placement& placement, DType dtype, ModelInfo& info);

    Device host() const { return host_; }
    /// Where the ids and the embeddings go.
    Device firstDevice() const { return layers_.front().shards().front(); }
    const std::vector<Layer>& layers() const { return layers_; }

    /// Unless it is null, `logits` gets those of the last position, [rows × vocabulary], when the readback delivers.
    void forward(const StepInputs& inputs, Pass& pass, std::vector<float>* logits, const Progress& progress) const;

    /// What the head makes of any hidden states [rows, 1, width], as [rows × vocabulary].
    std::vector<float> logitsOf(const Tensor& hidden) const;

    /// The median length of a token's embedding, from an even sample of the vocabulary.
    double usualEmbeddingNorm() const;

    /// [ids, width], as the first layer would get them before any position is added.
    FloatArray embeddingsOf(std::span<const int64_t> ids) const;

private:
    void buildHead(const Architecture& architecture, Site site);
    Tensor lookUpTokens(const Indices& ids, Workspace& workspace) const;
    Tensor lookUpTokens(std::span<const int64_t> ids, Workspace& workspace) const;
    Tensor embed(const StepInputs& inputs, Pass& pass) const;
    Sharded normalizeLast(std::span<const Tensor> hidden, Pass& pass) const;
    void predict(std::span<const Tensor> hidden, Pass& pass, std::vector<float>& logits) const;

    Device host_;
    DType dtype_;
    DType residualType_;
    double embeddingScale_;
    std::optional<double> logitCap_;
    std::string tokenTableName_, positionTableName_, finalNormName_;
    Tensor tokenTable_;
    Tensor positionTable_;
    std::vector<Layer> layers_;
    std::vector<Norm> finalNorms_;
    std::optional<Linear> head_;
};

}  // namespace genscope
