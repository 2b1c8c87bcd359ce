#pragma once

#include <map>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/base/json.h"

/// The added and special tokens that the files beside a tokenizer list. Each is an object as in a tokenizer.json.
namespace genscope::text {

inline constexpr const char* kSettingsName = "tokenizer_config.json";

/// That file, with what older releases of transformers kept in special_tokens_map.json. Either may be missing.
Json readTokenizerSettings(const Path& folder);

/// Those that `settings` give a role, such as `eos_token` or `image_token`, and then those that they only call special.
std::vector<Json> specialTokensIn(const Json& settings);

/// The added tokens in the order of their ids. If the settings have no list of them, they are those of the folder's
/// added_tokens.json and of `inFile`, the tokenizer.json's own. `settings` are the `given` ones and the class's
/// defaults.
std::vector<Json> addedTokensIn(const Path& folder, const Json& given, const Json& settings, const Json& inFile);

/// Numbers tokens as the tokenizers library does: one keeps the id that it has, and a new one takes the next.
class TokenList {
public:
    /// The vocabulary must outlive the list. `numbered` are tokens that have their ids already.
    TokenList(const Json& vocabulary, const Json& numbered);

    bool has(const Json& token) const;
    /// Replaces the options of a token that is there, except that a special one stays so.
    void add(Json token);
    /// Of a token as the settings spell it.
    std::int64_t idOf(const Json& spelled) const;
    Json all() const;

private:
    const Json& vocabulary_;
    std::map<std::string, Json> byContent_;
    std::int64_t nextId_;
};

}  // namespace genscope::text
