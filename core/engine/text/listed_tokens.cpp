#include "core/engine/text/listed_tokens.h"

#include <algorithm>
#include <array>

#include "core/base/mapped_file.h"
#include "core/base/settings_file.h"
#include "core/base/strings.h"

namespace genscope::text {
namespace {

constexpr const char* kExtras = "extra_special_tokens";
constexpr const char* kOlderExtras = "additional_special_tokens";
constexpr std::array<std::string_view, 7> kRoles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                 "pad_token", "cls_token", "mask_token"};

/// A token is spelled as its text, or as an object with its options.
Json asToken(const Json& spelled, bool isSpecial) {
    Json token = spelled.is_object() ? spelled : Json{{"content", spelled}};
    token["special"] = isSpecial || token.value("special", false);
    token.emplace("normalized", token["special"] == false);
    return token;
}

bool isAmong(const std::vector<Json>& tokens, const Json& content) {
    return std::ranges::any_of(tokens, [&](const Json& token) { return token.at("content") == content; });
}

void append(std::vector<Json>& tokens, const Json& spelled) {
    if (!spelled.is_null()) tokens.push_back(asToken(spelled, true));
}

std::vector<Json> rolesIn(const Json& settings) {
    std::vector<Json> tokens;
    for (const std::string_view role : kRoles) append(tokens, settings.value(role, Json()));
    for (const auto& entry : settings.items()) {
        const bool isOwnRole = entry.key().ends_with("_token") && std::ranges::count(kRoles, entry.key()) == 0;
        if (isOwnRole && (entry.value().is_string() || entry.value().contains("content")))
            append(tokens, entry.value());
    }
    if (const Json named = settings.value(kExtras, Json()); named.is_object()) {
        for (const Json& token : named) append(tokens, token);
    }
    return tokens;
}

/// By id. A token is matched in normalized text unless the settings give it a usual role or list it as special.
std::map<std::int64_t, Json> readAddedTokensFile(const Path& file, const Json& settings) {
    std::vector<Json> special;
    for (const std::string_view role : kRoles) append(special, settings.value(role, Json()));
    if (const Json listed = settings.value(kExtras, Json()); listed.is_array()) {
        for (const Json& token : listed) append(special, token);
    }
    std::map<std::int64_t, Json> byId;
    const Json ids = isPresent(file) ? readSettingsFile(file) : Json::object();
    for (const auto& entry : ids.items())
        byId[entry.value().get<std::int64_t>()] = asToken(entry.key(), isAmong(special, entry.key()));
    return byId;
}

}  // namespace

Json readTokenizerSettings(const Path& folder) {
    Json settings = isPresent(folder / kSettingsName) ? readSettingsFile(folder / kSettingsName) : Json::object();
    if (settings.contains(kOlderExtras)) settings.emplace(kExtras, settings[kOlderExtras]);
    settings.erase(kOlderExtras);
    const Path older = folder / "special_tokens_map.json";
    if (!settings.contains("added_tokens_decoder") && isPresent(older)) settings.update(readSettingsFile(older));
    return settings;
}

std::vector<Json> specialTokensIn(const Json& settings) {
    std::vector<Json> tokens = rolesIn(settings);
    const bool hasList = settings.value(kExtras, Json()).is_array();
    for (const Json& token : settings.value(hasList ? kExtras : kOlderExtras, Json())) append(tokens, token);
    return tokens;
}

std::vector<Json> addedTokensIn(const Path& folder, const Json& given, const Json& settings, const Json& inFile) {
    std::map<std::int64_t, Json> byId;
    if (given.contains("added_tokens_decoder")) {
        for (const auto& entry : given["added_tokens_decoder"].items()) {
            const auto id = parseInteger(entry.key());
            if (!id) throw InputError(folder / kSettingsName, entry.key() + " is not the id of a token");
            byId[*id] = entry.value();
        }
    } else {
        byId = readAddedTokensFile(folder / "added_tokens.json", given);
        for (const Json& token : inFile) byId[token.at("id").get<std::int64_t>()] = token;
    }
    const std::vector<Json> roles = rolesIn(settings);
    std::vector<Json> tokens;
    tokens.reserve(byId.size());
    for (const auto& entry : byId) tokens.push_back(asToken(entry.second, isAmong(roles, entry.second.at("content"))));
    return tokens;
}

TokenList::TokenList(const Json& vocabulary, const Json& numbered)
    : vocabulary_(vocabulary), nextId_(std::ssize(vocabulary)) {
    for (const Json& token : numbered) {
        byContent_[token.at("content")] = token;
        nextId_ = std::max(nextId_, std::int64_t{token.at("id").get<std::uint32_t>()} + 1);
    }
}

bool TokenList::has(const Json& token) const {
    return byContent_.contains(token.at("content"));
}

void TokenList::add(Json token) {
    const std::string content = token.at("content");
    if (content.empty()) return;
    const std::int64_t id = has(token) ? idOf(token) : vocabulary_.value(content, nextId_);
    if (id == nextId_) ++nextId_;
    token["id"] = id;
    if (has(token) && byContent_[content].value("special", false)) token["special"] = true;
    byContent_[content] = std::move(token);
}

std::int64_t TokenList::idOf(const Json& spelled) const {
    const auto found = byContent_.find(asToken(spelled, true).at("content"));
    if (found == byContent_.end()) throw std::runtime_error("a special token is empty");
    return found->second.at("id");
}

Json TokenList::all() const {
    Json tokens = Json::array();
    for (const auto& entry : byContent_) tokens.push_back(entry.second);
    return tokens;
}

}  // namespace genscope::text
