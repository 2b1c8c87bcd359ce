#include "core/engine/model/families/common.h"

namespace genscope::families {

Architecture gpt2(const Config& config) {
    if (config.flag("add_cross_attention", false)) config.refuse("add_cross_attention");
    const int64_t width = config.size(config.either("hidden_size", "n_embd"), 768);
    const int64_t heads = config.size(config.either("num_attention_heads", "n_head"), 12);
    if (width % heads != 0) config.reject("n_head", "expected a divisor of n_embd, " + std::to_string(width));
    const int64_t mlpWidth = config.size("n_inner", 4 * width);
    const auto norm = [&](const std::string& name) {
        return NormSpec{name, width, config.number("layer_norm_epsilon", 1e-5), NormSpec::Kind::Layer};
    };
    const auto linear = [](const std::string& name, int64_t in, int64_t out, int64_t index = 0, int64_t fused = 1) {
        return LinearSpec{name, in, out, true, true, index, fused};
    };

    Architecture model{.prefixes = {"transformer."},
                       .skipped = {".attn.bias", ".attn.masked_bias"},
                       .width = width,
                       .vocabulary = config.size("vocab_size", 50257),
                       .context = config.size(config.either("max_position_embeddings", "n_positions"), 1024),
                       .eosIds = {50256},
                       .embedding = "wte",
                       .learnedPositions = "wpe",
                       .finalNorm = norm("ln_f"),
                       .tied = config.flag("tie_word_embeddings", true)};
    const int64_t count = readModuleCount(config, config.either("num_hidden_layers", "n_layer"), 12);
    for (int64_t index = 0; index < count; ++index) {
        const std::string name = "h." + std::to_string(index);
        AttentionSpec attention = attentionSpec(config, name + ".attn", width, heads, heads, width / heads);
        attention.query = linear(name + ".attn.c_attn", width, width, 0, 3);
        attention.key = linear(name + ".attn.c_attn", width, width, 1, 3);
        attention.value = linear(name + ".attn.c_attn", width, width, 2, 3);
        attention.output = linear(name + ".attn.c_proj", width, width);
        if (!config.flag("scale_attn_weights", true)) attention.scale = 1;
        if (config.flag("scale_attn_by_inverse_layer_idx", false)) attention.scale /= static_cast<double>(index + 1);
        const MlpSpec mlp{.name = name + ".mlp",
                          .up = linear(name + ".mlp.c_fc", width, mlpWidth),
                          .down = linear(name + ".mlp.c_proj", mlpWidth, width),
                          .activation = readActivation(config, "activation_function", "gelu_new"),
                          .activationModule = "act"};
        model.layers.push_back({name, {{norm(name + ".ln_1"), attention}, {norm(name + ".ln_2"), mlp}}});
    }
    return model;
}

}  // namespace genscope::families
