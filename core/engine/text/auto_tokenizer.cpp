#include "core/engine/text/auto_tokenizer.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/settings_file.h"
#include "core/base/text_encoding.h"
#include "core/engine/text/bpe.h"
#include "core/engine/text/listed_tokens.h"
#include "core/engine/text/stages.h"
#include "core/engine/text/tokenizer_classes.h"

namespace genscope::text {
namespace {

Json readMerges(const Path& path) {
    constexpr size_t kMaxMerges = 4'000'000;
    const std::string text = decodeText(MappedFile(path).bytes(), path);
    if (std::max(std::ranges::count(text, '\n'), std::ranges::count(text, '\r')) > std::int64_t{kMaxMerges})
        throw InputError(path, "it has over four million lines");
    Json merges = Json::array();
    for (std::string_view rest = text; !rest.empty();) {
        const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
        rest.remove_prefix(std::min(rest.size(), line.size() + 1));
        if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
    }
    return merges;
}

/// Keeps the vocabulary, the merges and the post-processor.
void rebuild(Json& pipeline, const TokenizerClass& kind, const Json& settings) {
    Json rebuilt = kind.stages(settings);
    for (const char* part : {"vocab", "merges"}) rebuilt["model"][part] = std::move(pipeline.at("model").at(part));
    rebuilt["post_processor"] = pipeline.value("post_processor", Json());
    pipeline = std::move(rebuilt);
}

/// The post-processor for `add_bos_token` and `add_eos_token`.
Json templateFor(const Json& settings, const TokenList& tokens) {
    Json around{{"type", "TemplateProcessing"}};
    const auto addIfAsked = [&](const std::string& role) {
        if (settings.value("add_" + role, Json()) != true || settings.value(role, Json()).is_null()) return;
        around["single"].push_back({{"SpecialToken", {{"id", role}}}});
        around["special_tokens"][role]["ids"].push_back(tokens.idOf(settings[role]));
    };
    addIfAsked("bos_token");
    around["single"].push_back({{"Sequence", "A"}});
    addIfAsked("eos_token");
    return around;
}

void warnOfOtherIds(const Path& folder, const Json& pipeline, const Json& settings, const std::string& name) {
    const auto warn = [&](const std::string& doubt) {
        log::warn(fmt::format("{}: {}", (folder / kSettingsName).string(), doubt));
    };
    const Json decoder = pipeline.value("decoder", Json());
    if (name != kPlainClass && findTokenizerClass(name) == nullptr) {
        warn(fmt::format("genscope does not know the class {}, so its ids may differ from transformers'", name));
    } else if (name == "LlamaTokenizer" && decoder.is_object() && decoder.value("type", "") == "ByteLevel") {
        warn(
            "LlamaTokenizer does not suit this byte-level vocabulary and drops its spaces, as it does in transformers");
    } else if (settings.value("fix_mistral_regex", Json()) == true) {
        warn("fix_mistral_regex is not applied, so the pattern is the one that tokenizer.json has");
    }
}

void applySettings(Json& pipeline, const Path& folder, bool isWhole) {
    const Json given = readTokenizerSettings(folder);
    const Json config = isPresent(folder / "config.json") ? readSettingsFile(folder / "config.json") : Json::object();
    const bool saysNothing = !isWhole && !config.contains("model_type") && !given.contains("tokenizer_class");
    const std::string name = saysNothing ? kGpt2Class : chooseTokenizerClass(folder, given, config);
    // A vocabulary and merges do not say how a text is split into words.
    if (!isWhole && name != kGpt2Class && name != kNeoXClass && name != kQwenClass)
        throw Unsupported("vocab.json of", name);
    warnOfOtherIds(folder, pipeline, given, name);

    const TokenizerClass* kind = findTokenizerClass(name);
    Json settings = kind != nullptr ? Json::parse(kind->specialTokens) : Json::object();
    settings.update(given);
    const auto added = addedTokensIn(folder, given, settings, pipeline.value("added_tokens", Json()));
    if (kind != nullptr) rebuild(pipeline, *kind, settings);
    TokenList tokens(pipeline.at("model").at("vocab"), pipeline.value("added_tokens", Json()));
    for (const Json& token : added) tokens.add(token);
    for (const Json& token : specialTokensIn(settings)) {
        // Qwen's class adds each again, without its options.
        if (name == kQwenClass) tokens.add({{"content", token.at("content")}, {"special", true}});
        if (!tokens.has(token)) tokens.add(token);
    }
    // Beside a tokenizer.json, transformers ignores `add_bos_token` and `add_eos_token`.
    if (!isWhole) pipeline["post_processor"] = templateFor(settings, tokens);
    if (isWhole && name == kNeoXClass) pipeline.erase("post_processor");
    pipeline["added_tokens"] = tokens.all();
    pipeline["split_special_tokens"] = settings.value("split_special_tokens", Json()) == true;
}

}  // namespace

Json readPipeline(const Path& file) {
    const Path folder = file.parent_path();
    const bool isWhole = file.filename() != "vocab.json";
    Json pipeline = readJsonFile(file);
    if (isWhole && !isPresent(folder / kSettingsName)) return pipeline;
    if (!isWhole) {
        Json vocabulary = std::exchange(pipeline, Json());
        pipeline["model"]["vocab"] = std::move(vocabulary);
        pipeline["model"]["merges"] = readMerges(folder / "merges.txt");
    }
    refuseOtherModels(pipeline.at("model"));
    try {
        applySettings(pipeline, folder, isWhole);
    } catch (const Json::exception& error) {
        throw InputError(folder / kSettingsName, "the tokenizer's settings are not valid: " + jsonCause(error));
    }
    return pipeline;
}

}  // namespace genscope::text
