#include "core/session/checkpoint_files.h"

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/io/adapter.h"

namespace genscope {
namespace {

Json jsonIn(const Path& model, const char* name) {
    const Path file = folderWith(model, name) / name;
    Json json = isPresent(file) ? readJsonFile(file) : Json::object();
    if (!json.is_object()) throw InputError(file, "expected a JSON object");
    return json;
}

void flatten(const Json& object, const std::string& prefix, Settings& settings) {
    for (const auto& [key, value] : object.items()) {
        if (key.starts_with('_')) continue;
        if (value.is_object() && !value.contains("__float__")) {
            flatten(value, prefix + key + ".", settings);
        } else {
            settings[prefix + key] = dumpJson(value);
        }
    }
}

Settings settingsIn(const Path& model, const char* name) {
    Settings settings;
    flatten(jsonIn(model, name), "", settings);
    return settings;
}

/// Each stage as one line. A vocabulary is too long for that, and is compared apart.
Settings tokenizerIn(const Json& tokenizer, const Path& model) {
    Settings settings;
    for (const char* stage : {"normalizer", "pre_tokenizer", "post_processor", "decoder"})
        settings[stage] = dumpJson(tokenizer.value(stage, Json()));
    for (const Json& added : tokenizer.value("added_tokens", Json::array()))
        settings["added token " + dumpJson(added.value("id", Json()))] = dumpJson(added.value("content", Json()));
    const Json config = jsonIn(model, "tokenizer_config.json");
    for (const char* key : {"bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token", "add_prefix_space",
                            "tokenizer_class"}) {
        const Json value = config.value(key, Json());
        settings[key] = dumpJson(value.is_object() ? value.value("content", Json()) : value);
    }
    return settings;
}

void addVocabularyDifferences(const Json& a, const Json& b, std::vector<Difference>& differences) {
    for (const char* key : {"vocab", "merges"}) {
        const Json::json_pointer place(std::string("/model/") + key);
        if (!a.contains(place) || !b.contains(place) || a[place] == b[place]) continue;
        const Json& inA = a[place];
        const Json& inB = b[place];
        // Releases write a merge as one text or as a pair.
        const auto plain = [](const Json& entry) {
            return entry.is_array() && entry.size() == 2 && entry[1].is_string() && entry[0].is_string()
                       ? Json(entry[0].get<std::string>() + " " + entry[1].get<std::string>())
                       : entry;
        };
        if (inA.is_array() && inB.is_array() && std::ranges::equal(inA, inB, {}, plain, plain)) continue;
        differences.push_back({"tokenizer", key, countOf(std::ssize(inA), "item"),
                               countOf(std::ssize(inB), "item") + (inA.size() == inB.size() ? ", but others" : "")});
    }
}

std::optional<std::string> templateIn(const Path& model) {
    const Path folder = folderWith(model, "tokenizer_config.json");
    if (const Path file = folder / "chat_template.jinja"; isPresent(file)) return std::string(MappedFile(file).bytes());
    for (const char* name : {"chat_template.json", "tokenizer_config.json"}) {
        const Json found = jsonIn(folder, name).value("chat_template", Json());
        if (!found.is_null()) return found.is_string() ? found.get<std::string>() : dumpJson(found);
    }
    return std::nullopt;
}

}  // namespace

std::vector<Difference> differencesInFiles(const Path& a, const Path& b) {
    std::vector<Difference> differences =
        configDifferences(settingsIn(a, "config.json"), settingsIn(b, "config.json"), false);
    const auto add = [&](const std::vector<Difference>& more) {
        differences.insert(differences.end(), more.begin(), more.end());
    };
    const auto generationIn = [](const Path& model) {
        Settings settings = settingsIn(model, "generation_config.json");
        // Without that file, config.json says where to stop.
        const Settings config = settings.empty() ? settingsIn(model, "config.json") : Settings();
        if (config.contains("eos_token_id")) settings["eos_token_id"] = config.at("eos_token_id");
        if (const auto eos = settings.find("eos_token_id");
            eos != settings.end() && !eos->second.starts_with('[') && eos->second != "null")
            eos->second = "[" + eos->second + "]";
        return settings;
    };
    add(differencesOf("setting", generationIn(a), generationIn(b)));
    const std::array tokenizers{jsonIn(a, "tokenizer.json"), jsonIn(b, "tokenizer.json")};
    if (!tokenizers[0].empty() && !tokenizers[1].empty()) {
        add(differencesOf("tokenizer", tokenizerIn(tokenizers[0], a), tokenizerIn(tokenizers[1], b)));
        addVocabularyDifferences(tokenizers[0], tokenizers[1], differences);
    } else if (tokenizers[0].empty() != tokenizers[1].empty()) {
        const auto has = [](const Json& each) { return each.empty() ? "absent" : "present"; };
        differences.push_back({"tokenizer", "tokenizer.json", has(tokenizers[0]), has(tokenizers[1])});
    }
    if (const auto [inA, inB] = std::pair(templateIn(a), templateIn(b)); inA != inB)
        differences.push_back({"template", "chat_template", inA, inB});
    return differences;
}

std::string topKeyOf(const Difference& difference) {
    return difference.name.substr(0, difference.name.find('.'));
}

void linkWithSetting(const Path& a, const Path& b, const std::string& key, const Path& target) {
    // Releases spread the rotary settings over several keys, which only make sense together.
    const auto belongs = [&](const std::string& other) {
        return other == key || (key.starts_with("rope") && other.starts_with("rope"));
    };
    Json config = Json::object();
    for (const auto& [model, isSecond] : {std::pair(&a, false), {&b, true}}) {
        const Json own = jsonIn(*model, "config.json");
        for (const auto& [name, value] : own.items()) {
            if (belongs(name) == isSecond) config[name] = value;
        }
    }
    std::filesystem::create_directories(target);
    for (const auto& entry :
         std::filesystem::directory_iterator(std::filesystem::absolute(folderWith(a, "config.json")))) {
        if (entry.path().filename() != "config.json")
            std::filesystem::create_symlink(entry.path(), target / entry.path().filename());
    }
    replaceFile(target / "config.json", {dumpJson(config)});
}

}  // namespace genscope
