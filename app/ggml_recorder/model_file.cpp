#include "app/ggml_recorder/model_file.h"

#include <regex>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "app/ggml_recorder/ggml.h"
#include "core/base/byte_level.h"
#include "core/base/json.h"
#include "core/base/strings.h"

namespace genscope::ggml {
namespace {

/// As the format numbers them.
enum class ValueType : std::uint8_t { UInt32 = 4, Int32, Float32, Bool, String, Array };

std::optional<std::string> settingAt(const void* header, int64_t key) {
    switch (static_cast<ValueType>(call<int>("gguf_get_kv_type", header, key))) {
        case ValueType::UInt32: return std::to_string(call<uint32_t>("gguf_get_val_u32", header, key));
        case ValueType::Int32: return std::to_string(call<int32_t>("gguf_get_val_i32", header, key));
        case ValueType::Float32: return fmt::to_string(call<float>("gguf_get_val_f32", header, key));
        case ValueType::Bool: return fmt::to_string(call<bool>("gguf_get_val_bool", header, key));
        case ValueType::String: return Json(toUtf8Lossy(call<const char*>("gguf_get_val_str", header, key))).dump();
        default: return std::nullopt;
    }
}

std::vector<std::string> stringsAt(const void* header, int64_t key) {
    const auto is = [&](const char* question, ValueType type) {
        return call<int>(question, header, key) == static_cast<int>(type);
    };
    if (!is("gguf_get_kv_type", ValueType::Array) || !is("gguf_get_arr_type", ValueType::String)) return {};
    const auto stringAt = reinterpret_cast<const char* (*)(const void*, int64_t, size_t)>(require("gguf_get_arr_str"));
    std::vector<std::string> strings(call<size_t>("gguf_get_arr_n", header, key));
    for (size_t index = 0; index < strings.size(); ++index) strings[index] = stringAt(header, key, index);
    return strings;
}

}  // namespace

std::optional<ModelFile> ModelFile::read(const char* path, const void* header) {
    ModelFile file{std::filesystem::absolute(path).lexically_normal()};
    for (int64_t key = 0, count = call<int64_t>("gguf_get_n_kv", header); key < count; ++key) {
        const std::string name = toUtf8Lossy(call<const char*>("gguf_get_key", header, key));
        if (name == "tokenizer.ggml.tokens") file.tokens = stringsAt(header, key);
        if (auto value = settingAt(header, key)) file.settings[name] = std::move(*value);
    }
    return file.integer(".block_count") ? std::optional(std::move(file)) : std::nullopt;
}

std::string ModelFile::text(const std::string& key) const {
    const auto found = settings.find(key);
    return found != settings.end() && found->second.starts_with('"') ? Json::parse(found->second).get<std::string>()
                                                                     : "";
}

std::optional<int64_t> ModelFile::integer(const std::string& key) const {
    const auto found = settings.find(key.starts_with('.') ? text("general.architecture") + key : key);
    return found == settings.end() ? std::nullopt : parseInteger(found->second);
}

std::optional<std::string> ModelFile::piece(int64_t id) const {
    if (!Range{0, std::ssize(tokens)}.contains(id)) return std::nullopt;
    const std::string& token = tokens[id];
    if (text("tokenizer.ggml.model") == "gpt2") return text::unspellBytes(token);
    static const std::regex kByte("<0x[0-9A-F]{2}>");
    static const std::regex kBlank("▁");
    if (std::regex_match(token, kByte))
        return std::string(1, static_cast<char>(std::stoi(token.substr(3), nullptr, 16)));
    return std::regex_replace(token, kBlank, " ");
}

}  // namespace genscope::ggml
