#include "core/report/public_names.h"

#include <algorithm>
#include <regex>

#include "core/base/strings.h"

namespace genscope {
namespace {

bool isListed(std::string_view name, std::string_view list) {
    return std::ranges::count(splitList(list), name) > 0;
}

}  // namespace

bool isPublicInput(std::string_view path) {
    std::string words(path);
    std::ranges::replace_if(words, [](char c) { return c == '.' || c == '[' || c == ']'; }, ' ');
    return std::ranges::all_of(splitList(words), [](const std::string& word) {
        return parseInteger(word) || isPublicMask(word) ||
               isListed(word,
                        "args attention_mask cache cache_params cache_position causal_mask cos encoder_attention_mask "
                        "encoder_hidden_states freqs_cis hidden_states ids idx input_ids input_pos inputs_embeds keys "
                        "logits mask past_key_value past_key_values pixel_values position_embeddings position_ids "
                        "positions sin state token_type_ids tokens values x");
    });
}

bool isPublicFamily(std::string_view family) {
    return isListed(family,
                    "bamba bart bloom cohere deepseek_v2 deepseek_v3 falcon falcon_h1 falcon_mamba gemma gemma2 gemma3 "
                    "gemma3_text glm4 gpt2 gpt_neo gpt_neox gpt_oss gptj granite jamba lfm2 llama llama4 llava mamba "
                    "mamba2 mistral mixtral nemotron_h olmo olmo2 opt phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl "
                    "qwen3 qwen3_moe qwen3_next qwen3_vl rwkv smollm3 starcoder2 t5 whisper zamba2");
}

bool isPublicException(std::string_view name) {
    return isListed(name,
                    "AcceleratorError AssertionError AttributeError Exception FileNotFoundError ImportError IndexError "
                    "KeyError KeyboardInterrupt MemoryError ModuleNotFoundError NameError NotImplementedError OSError "
                    "OutOfMemoryError OverflowError RecursionError RuntimeError TimeoutError TypeError ValueError "
                    "ZeroDivisionError");
}

bool isPublicMask(std::string_view kind) {
    return kind.empty() ||
           isListed(kind, "chunked_attention cross_attention full_attention linear_attention sliding_attention");
}

std::string publicVersion(const std::string& version) {
    static const std::regex kPublic(R"(^[\d.]{1,20}((a|b|rc|dev|post)\d{1,9})?(\+(cpu|(cu|rocm)[\d.]{1,9})$)?)");
    std::smatch match;
    return std::regex_search(version, match, kPublic) ? match.str() : "";
}

}  // namespace genscope
