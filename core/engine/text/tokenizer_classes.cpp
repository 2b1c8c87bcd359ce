#include "core/engine/text/tokenizer_classes.h"

#include <map>

#include <nlohmann/json.hpp>

namespace genscope::text {
namespace {

Json byteLevelStage(const Json& settings, bool splits) {
    return {{"type", "ByteLevel"},
            {"add_prefix_space", settings.value("add_prefix_space", Json()) == true},
            {"use_regex", splits}};
}

Json gpt2Stages(const Json& settings) {
    return {{"pre_tokenizer", byteLevelStage(settings, true)}, {"decoder", {{"type", "ByteLevel"}}}};
}

Json neoXStages(const Json& settings) {
    Json stages = gpt2Stages(settings);
    stages["normalizer"]["type"] = "NFC";
    return stages;
}

Json qwenStages(const Json& settings) {
    constexpr const char* kWords =
        R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
    const Json words{{"type", "Split"}, {"pattern", {{"Regex", kWords}}}, {"behavior", "Isolated"}};
    Json stages = neoXStages(settings);
    stages["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {words, byteLevelStage(settings, false)}}};
    return stages;
}

Json sentencePieceStages() {
    return Json::parse(R"({
        "model": {"fuse_unk": true, "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    })");
}

Json llamaStages(const Json& settings) {
    const bool prepends = settings.value("add_prefix_space", Json()) != false;
    const char* scheme = !prepends ? "never" : settings.value("legacy", Json()) == true ? "always" : "first";
    Json stages = sentencePieceStages();
    stages["pre_tokenizer"] = {
        {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", false}};
    if (prepends)
        stages["decoder"]["decoders"].push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    return stages;
}

Json gemmaStages(const Json& settings) {
    Json stages = sentencePieceStages();
    const Json& unknown = settings.at("unk_token");
    stages["model"]["unk_token"] = unknown.is_object() ? unknown.at("content") : unknown;
    stages["normalizer"] = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", "▁"}};
    return stages;
}

/// Empty if it names none.
std::string classNamedIn(const Json& file) {
    const Json named = file.value("tokenizer_class", Json());
    std::string name = named.is_null() ? "" : named.get<std::string>();
    if (name.ends_with("Fast")) name.resize(name.size() - 4);
    return name == "PreTrainedTokenizer" || name == "BloomTokenizer" ? kPlainClass : name;
}

/// transformers knows these models of the Hub, by name, to name the wrong class.
bool namesTheWrongClass(const Path& folder) {
    const std::string path = folder.string();
    return path.find("models--deepseek-ai--DeepSeek-R1-Distill-Llama-") != std::string::npos ||
           path.find("models--deepseek-ai--deepseek-coder-") != std::string::npos;
}

}  // namespace

std::string chooseTokenizerClass(const Path& folder, const Json& settings, const Json& config) {
    static const std::map<std::string, std::string> kOfFamily{
        {"gemma3", "GemmaTokenizer"}, {"gemma3_text", "GemmaTokenizer"}, {"gpt2", kGpt2Class},  {"mamba", kNeoXClass},
        {"mamba2", kNeoXClass},       {"mistral", kPlainClass},          {"qwen2", kQwenClass}, {"qwen3", kQwenClass},
        {"qwen3_vl", kQwenClass},
    };
    const std::string family = config.value("model_type", "");
    std::string named = classNamedIn(classNamedIn(settings).empty() ? config : settings);
    if (named.empty()) return kOfFamily.contains(family) ? kOfFamily.at(family) : kPlainClass;
    const Json code = settings.value("auto_map", Json());
    if (code.is_array() || code.contains("AutoTokenizer")) return named;
    if (namesTheWrongClass(folder)) return kPlainClass;
    // For these two, transformers does not believe the file.
    return family == "mistral" || family == "qwen2" ? kOfFamily.at(family) : named;
}

const TokenizerClass* findTokenizerClass(const std::string& name) {
    static const std::map<std::string, TokenizerClass> kClasses{
        {kGpt2Class,
         {R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"})", gpt2Stages}},
        {kNeoXClass,
         {R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>",
              "pad_token": "<|padding|>"})",
          neoXStages}},
        {kQwenClass,
         {R"({"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"})", qwenStages}},
        {"LlamaTokenizer", {R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})", llamaStages}},
        {"GemmaTokenizer",
         {R"({"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
              "mask_token": "<mask>"})",
          gemmaStages}},
    };
    const auto found = kClasses.find(name);
    return found == kClasses.end() ? nullptr : &found->second;
}

}  // namespace genscope::text
