#include "core/engine/model/families/common.h"

#include <cmath>

#include <fmt/format.h>

#include "core/trace/records.h"

namespace genscope::families {

Activation readActivation(const Config& config, const std::string& key, const std::string& fallback) {
    static const std::map<std::string, Activation> known{
        {"silu", Activation::Silu},          {"swish", Activation::Silu},
        {"gelu", Activation::Gelu},          {"gelu_new", Activation::GeluTanh},
        {"gelu_fast", Activation::GeluTanh}, {"gelu_pytorch_tanh", Activation::GeluTanh},
        {"relu", Activation::Relu},          {"relu2", Activation::ReluSquared},
        {"tanh", Activation::Tanh},
    };
    const auto found = known.find(config.text(key, fallback));
    if (found == known.end()) config.refuse(key, "silu, gelu, gelu_new, gelu_pytorch_tanh, relu, relu2 and tanh");
    return found->second;
}

int64_t readModuleCount(const Config& config, const std::string& key, int64_t fallback) {
    constexpr int64_t kMaxModules = 1024;
    const int64_t count = config.size(key, fallback);
    if (count > kMaxModules) config.reject(key, fmt::format("expected at most {}", kMaxModules));
    return count;
}

AttentionSpec attentionSpec(const Config& config, const std::string& name, int64_t width, int64_t heads,
                            int64_t kvHeads, int64_t headDim) {
    if (heads % kvHeads != 0)
        config.reject("num_key_value_heads", fmt::format("expected a divisor of the {} heads", heads));
    return {.name = name,
            .heads = heads,
            .kvHeads = kvHeads,
            .headDim = headDim,
            .scale = 1 / std::sqrt(headDim),
            .query = {name + ".q_proj", width, heads * headDim},
            .key = {name + ".k_proj", width, kvHeads * headDim},
            .value = {name + ".v_proj", width, kvHeads * headDim},
            .output = {name + ".o_proj", heads * headDim, width}};
}

Architecture LlamaLayout::read(const Config& source) {
    config = source;
    width = config.size("hidden_size", width);
    mlpWidth = config.size("intermediate_size", mlpWidth);
    layerCount = readModuleCount(config, "num_hidden_layers", layerCount);
    heads = config.size("num_attention_heads", heads);
    kvHeads =
        config.isNull("num_key_value_heads") ? heads : config.size("num_key_value_heads", kvHeads.value_or(heads));
    headDim = config.size("head_dim", headDim.value_or(width / heads));
    context = config.size("max_position_embeddings", context);
    return {.prefixes = {"model."},
            .width = width,
            .vocabulary = config.size("vocab_size", vocabulary),
            .context = context,
            .eosIds = config.has("eos_token_id") ? config.integers("eos_token_id") : eosIds,
            .embedding = "embed_tokens",
            .finalNorm = norm("norm", width),
            .tied = config.flag("tie_word_embeddings", tied)};
}

RopeSpec LlamaLayout::rope() const {
    return readRope(config, ropeParametersOf(config), config.number("rope_theta", theta), headDim.value(), context);
}

NormSpec LlamaLayout::norm(const std::string& name, int64_t size) const {
    return {name, size, config.number("rms_norm_eps", 1e-6), normKind};
}

LayerSpec LlamaLayout::layer(int64_t index, const RopeSpec& rotation, std::optional<int64_t> window) const {
    const std::string name = fmt::format("layers.{}", index);
    AttentionSpec attention =
        attentionSpec(config, name + ".self_attn", width, heads, kvHeads.value(), headDim.value());
    attention.query.bias = attention.key.bias = attention.value.bias = qkvBias;
    attention.output.bias = outputBias;
    attention.rope = rotation;
    attention.window = window;
    if (normsQueriesAndKeys) {
        attention.queryNorm = norm(attention.name + ".q_norm", attention.headDim);
        attention.keyNorm = norm(attention.name + ".k_norm", attention.headDim);
    }
    const MlpSpec mlp{name + ".mlp", LinearSpec{name + ".mlp.gate_proj", width, mlpWidth, mlpBias},
                      LinearSpec{name + ".mlp.up_proj", width, mlpWidth, mlpBias},
                      LinearSpec{name + ".mlp.down_proj", mlpWidth, width, mlpBias},
                      readActivation(config, activationKey, activation)};
    return {
        name,
        {{norm(name + ".input_layernorm", width), attention}, {norm(name + ".post_attention_layernorm", width), mlp}}};
}

bool LlamaLayout::slides(int64_t index, bool otherwise) const {
    if (!config.has("layer_types")) return otherwise;
    const std::vector<std::string> types = config.texts("layer_types");
    if (std::ssize(types) != layerCount) config.reject("layer_types", fmt::format("expected {} entries", layerCount));
    if (types[index] != kFullAttention && types[index] != kSlidingAttention) {
        config.refuse("layer_types", "full_attention and sliding_attention");
    }
    return types[index] == kSlidingAttention;
}

Architecture readQwen(const Config& config, LlamaLayout layout) {
    Architecture model = layout.read(config);
    if (config.has("dual_chunk_attention_config")) config.refuse("dual_chunk_attention_config");
    const bool hasWindow = config.flag("use_sliding_window", false) && !config.isNull("sliding_window");
    const RopeSpec rope = layout.rope();
    for (int64_t index = 0; index < layout.layerCount; ++index) {
        const bool slides = layout.slides(index, index >= config.count("max_window_layers", 28)) && hasWindow;
        model.layers.push_back(
            layout.layer(index, rope, slides ? std::optional(config.size("sliding_window", 4096)) : std::nullopt));
    }
    return model;
}

Architecture mambaStack(const Config& config, int64_t vocabulary, int64_t width, bool tied) {
    width = config.size("hidden_size", width);
    return {.prefixes = {"backbone.", "model."},
            .width = width,
            .vocabulary = config.size("vocab_size", vocabulary),
            .embedding = "embeddings",
            .residualInFloat32 = config.flag("residual_in_fp32", true),
            .finalNorm = NormSpec{"norm_f", width, config.number("layer_norm_epsilon", 1e-5)},
            .tied = config.flag("tie_word_embeddings", tied)};
}

std::string nextMixerName(const Architecture& architecture) {
    return fmt::format("layers.{}.mixer", architecture.layers.size());
}

void addMambaLayer(Architecture& architecture, ModuleSpec mixer) {
    const std::string name = fmt::format("layers.{}", architecture.layers.size());
    const NormSpec norm{name + ".norm", architecture.width, architecture.finalNorm.epsilon};
    architecture.layers.push_back({name, {{norm, std::move(mixer)}}});
}

Mamba2Spec mamba2Spec(const Config& config, const SsmSpec& ssm, double epsilon, const std::string& limitKey) {
    if (ssm.heads % ssm.groups != 0)
        config.reject("n_groups", fmt::format("expected a divisor of the {} heads", ssm.heads));
    const std::vector<double> limit = config.has(limitKey) ? config.numbers(limitKey) : std::vector{0.0, HUGE_VAL};
    if (limit.size() != 2 || limit[0] > limit[1]) config.reject(limitKey, "expected a lower and an upper limit");
    return {ssm, {ssm.name + ".norm", ssm.inner(), epsilon}, limit[0], limit[1]};
}

}  // namespace genscope::families
