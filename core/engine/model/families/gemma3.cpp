#include <cmath>

#include "core/engine/model/families/common.h"
#include "core/trace/records.h"

namespace genscope::families {
namespace {

/// Gemma norms each module's output as well as its input.
LayerSpec sandwiched(LayerSpec layer, const LlamaLayout& layout) {
    SublayerSpec& attention = layer.sublayers[0];
    SublayerSpec& mlp = layer.sublayers[1];
    attention.after = layout.norm(layer.name + ".post_attention_layernorm", layout.width);
    mlp.before = layout.norm(layer.name + ".pre_feedforward_layernorm", layout.width);
    mlp.after = layout.norm(layer.name + ".post_feedforward_layernorm", layout.width);
    std::get<AttentionSpec>(attention.module).scale = 1 / std::sqrt(layout.config.number("query_pre_attn_scalar", 256));
    std::get<AttentionSpec>(attention.module).normsByHead = true;
    return layer;
}

}  // namespace

Architecture gemma3(const Config& whole) {
    const Config config = whole.has("text_config") ? whole.child("text_config") : whole;
    if (config.has("attn_logit_softcapping")) config.refuse("attn_logit_softcapping");
    if (config.flag("use_bidirectional_attention", false)) config.refuse("use_bidirectional_attention");
    LlamaLayout layout{.vocabulary = 262208,
                       .width = 2304,
                       .mlpWidth = 9216,
                       .layerCount = 26,
                       .heads = 8,
                       .kvHeads = 4,
                       .headDim = 256,
                       .context = 131072,
                       .eosIds = {1},
                       .activationKey = "hidden_activation",
                       .activation = "gelu_pytorch_tanh",
                       .normKind = NormSpec::Kind::RmsPlusOne,
                       .normsQueriesAndKeys = true};
    layout.qkvBias = layout.outputBias = config.flag("attention_bias", false);
    Architecture model = layout.read(config);
    model.prefixes = {"model.", "language_model.model.", "model.language_model.", "language_model."};
    if (whole.has("text_config")) model.stack = "model.language_model";
    model.skipped = {"vision_tower.", "multi_modal_projector."};
    model.embeddingScale = std::sqrt(layout.width);
    // With a vision tower, transformers takes the tie from the outer config, and does not cap the logits.
    model.tied = whole.flag("tie_word_embeddings", true);
    if (!whole.has("text_config") && config.has("final_logit_softcapping"))
        model.logitCap = config.requiredNumber("final_logit_softcapping");

    // In the old spelling, `rope_scaling` is for the full layers alone.
    const Config byKind = config.child("rope_parameters");
    const Config full = config.has("rope_scaling") ? config.child("rope_scaling") : byKind.child(kFullAttention);
    const double fullTheta = byKind.child(kFullAttention).number("rope_theta", config.number("rope_theta", 1e6));
    const RopeSpec fullRope = readRope(config, full, fullTheta, layout.headDim.value(), layout.context);
    const RopeSpec slidingRope =
        readRope(config, byKind.child(kSlidingAttention), config.number("rope_local_base_freq", 1e4),
                 layout.headDim.value(), layout.context);
    const int64_t window = config.size("sliding_window", 4096);
    for (int64_t index = 0; index < layout.layerCount; ++index) {
        const bool slides = layout.slides(index, (index + 1) % config.size("sliding_window_pattern", 6) != 0);
        model.layers.push_back(
            sandwiched(slides ? layout.layer(index, slidingRope, window) : layout.layer(index, fullRope), layout));
    }
    return model;
}

}  // namespace genscope::families
