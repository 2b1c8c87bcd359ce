#pragma once

#include "core/base/json.h"

/// transformers' tokenizer classes. Most keep only a file's vocabulary and merges, and bring the rest themselves.
namespace genscope::text {

inline constexpr const char* kPlainClass = "TokenizersBackend";
inline constexpr const char* kGpt2Class = "GPT2Tokenizer";
inline constexpr const char* kNeoXClass = "GPTNeoXTokenizer";
inline constexpr const char* kQwenClass = "Qwen2Tokenizer";

struct TokenizerClass {
    /// The special tokens that it has unless the settings say otherwise, by their keys.
    const char* specialTokens;
    /// The options of the model, the normalizer, the pre-tokenizer and the decoder.
    Json (*stages)(const Json& settings);
};

/// The name of the class that AutoTokenizer picks, from tokenizer_config.json's `settings` and the model's `config`.
std::string chooseTokenizerClass(const Path& folder, const Json& settings, const Json& config);

/// Null for `kPlainClass`, which runs a file as it is written, and for a class that is not known here.
const TokenizerClass* findTokenizerClass(const std::string& name);

}  // namespace genscope::text
