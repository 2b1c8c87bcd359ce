#include "core/engine/model/families/families.h"

#include <fmt/format.h>

namespace genscope {
namespace {

/// transformers reads these in the config of any family.
void refuseCommonOptions(const Config& config) {
    if (config.isNull("is_causal") || !config.flag("is_causal", true)) config.refuse("is_causal", "causal attention");
    if (config.flag("is_encoder_decoder", false)) config.refuse("is_encoder_decoder");
    if (!config.child("per_layer_config").keys().empty()) config.refuse("per_layer_config");
}

}  // namespace

Architecture readArchitecture(const Config& config) {
    static const std::map<std::string, Architecture (*)(const Config&)> known{
        {"gemma3", families::gemma3},   {"gemma3_text", families::gemma3},   {"gpt2", families::gpt2},
        {"llama", families::llama},     {"mamba", families::mamba},          {"mamba2", families::mamba2},
        {"mistral", families::mistral}, {"nemotron_h", families::nemotronH}, {"qwen2", families::qwen2},
        {"qwen3", families::qwen3},     {"qwen3_vl", families::qwen3Vl},
    };
    const std::string type = config.text("model_type");
    if (!known.contains(type)) {
        std::vector<std::string> names;
        names.reserve(known.size());
        for (const auto& entry : known) names.push_back(entry.first);
        config.refuse("model_type", fmt::format("{}", fmt::join(names, ", ")));
    }
    refuseCommonOptions(config);
    refuseCommonOptions(config.child("text_config"));
    Architecture architecture = known.at(type)(config);
    architecture.family = type;
    if (config.has("eos_token_id") || config.isNull("eos_token_id"))
        architecture.eosIds = config.integers("eos_token_id");
    return architecture;
}

}  // namespace genscope
