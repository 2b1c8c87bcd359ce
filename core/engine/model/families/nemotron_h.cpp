#include "core/engine/model/families/common.h"

namespace genscope::families {
namespace {

/// A letter for each layer: M is Mamba-2, * attention, - MLP and E MoE.
std::string readPattern(const Config& config) {
    static const std::map<std::string, char> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                                     {"attention", '*'}, {"full_attention", '*'},
                                                     {"mlp", '-'},       {"moe", 'E'}};
    const std::string listKey = config.either("layers_block_type", "layer_types");
    const std::string key = config.either(listKey, "hybrid_override_pattern");
    std::string pattern = key == listKey ? "" : config.text(key, "ME*-");
    for (const std::string& type : config.texts(listKey)) pattern += letters.contains(type) ? letters.at(type) : '?';
    if (pattern.find_first_not_of("M*-E") != std::string::npos)
        config.refuse(key, "Mamba-2, attention, MLP and MoE layers");
    if (pattern.empty() || pattern.size() > 1024) config.reject(key, "expected 1 to 1024 layers");
    return pattern;
}

Mamba2Spec mixer(const Config& config, const std::string& name, int64_t width, double epsilon) {
    const SsmSpec ssm{.name = name,
                      .width = width,
                      .heads = config.size("mamba_num_heads", 128),
                      .headDim = config.size("mamba_head_dim", 64),
                      .state = config.size("ssm_state_size", 128),
                      .groups = config.size(config.either("mamba_n_groups", "n_groups"), 8),
                      .kernel = config.size(config.either("mamba_d_conv", "conv_kernel"), 4),
                      .bias = config.flag("use_bias", false),
                      .convolutionBias = config.flag(config.either("mamba_conv_bias", "use_conv_bias"), true),
                      .activation = readActivation(config, "mamba_hidden_act", "silu")};
    Mamba2Spec spec = mamba2Spec(config, ssm, epsilon, config.either("mamba_dt_limit", "time_step_limit"));
    spec.gatedNorm.groups = ssm.groups;
    return spec;
}

AttentionSpec attention(const Config& config, const std::string& name, int64_t width) {
    if (config.has("sliding_window")) config.refuse("sliding_window");
    if (config.flag("attention_bias", false)) config.refuse("attention_bias");
    const int64_t heads = config.size("num_attention_heads", 32);
    const int64_t kvHeads = config.isNull("num_key_value_heads") ? heads : config.size("num_key_value_heads", 8);
    return attentionSpec(config, name, width, heads, kvHeads, config.size("head_dim", 128));
}

MlpSpec mlp(const Config& config, const std::string& name, int64_t width, int64_t inner, bool bias) {
    return {.name = name,
            .up = LinearSpec{name + ".up_proj", width, inner, bias},
            .down = LinearSpec{name + ".down_proj", inner, width, bias},
            .activation = readActivation(config, "mlp_hidden_act", "relu2")};
}

MoeSpec moe(const Config& config, const std::string& name, int64_t width, bool bias) {
    MoeSpec spec{.name = name,
                 .width = width,
                 .shared = mlp(config, name + ".shared_experts", width,
                               config.size("moe_shared_expert_intermediate_size", 7688), bias),
                 .expertsPerToken = config.size("num_experts_per_tok", 2),
                 .groups = config.size("n_group", 1),
                 .groupsPerToken = config.size("topk_group", 1),
                 .normalizeWeights = config.flag("norm_topk_prob", true),
                 .weightScale = config.number("routed_scaling_factor", 1)};
    const int64_t latent = config.size("moe_latent_size", width);
    if (config.has("moe_latent_size")) {
        spec.toLatent = {name + ".fc1_latent_proj", width, latent, bias};
        spec.fromLatent = {name + ".fc2_latent_proj", latent, width, bias};
    }
    const int64_t count = readModuleCount(config, config.either("num_local_experts", "n_routed_experts"), 8);
    if (count % spec.groups != 0) config.reject("n_group", "expected a divisor of n_routed_experts");
    if (spec.expertsPerToken > count) config.reject("num_experts_per_tok", "expected at most n_routed_experts");
    for (int64_t expert = 0; expert < count; ++expert) {
        spec.experts.push_back(mlp(config, name + ".experts." + std::to_string(expert), latent,
                                   config.size("moe_intermediate_size", 7688), false));
    }
    return spec;
}

}  // namespace

Architecture nemotronH(const Config& config) {
    Architecture model = mambaStack(config, 131072, 4096, false);
    model.stack = "model";
    model.skipped = {"mtp."};
    model.context = config.size("max_position_embeddings", 4096);
    model.eosIds = {2};
    model.residualInFloat32 = config.flag("residual_in_fp32", false);
    const bool bias = config.flag("mlp_bias", false);
    for (const char kind : readPattern(config)) {
        const std::string name = nextMixerName(model);
        if (kind == 'M') addMambaLayer(model, mixer(config, name, model.width, model.finalNorm.epsilon));
        if (kind == '*') addMambaLayer(model, attention(config, name, model.width));
        if (kind == '-')
            addMambaLayer(model, mlp(config, name, model.width, config.size("intermediate_size", 21504), bias));
        if (kind == 'E') addMambaLayer(model, moe(config, name, model.width, bias));
    }
    return model;
}

}  // namespace genscope::families
