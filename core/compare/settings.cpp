#include "core/compare/settings.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

std::optional<double> asNumber(const std::string& text) {
    char* end = nullptr;
    const double number = std::strtod(text.c_str(), &end);
    return !text.empty() && *end == '\0' ? std::optional(number) : std::nullopt;
}

/// 10000 and 10000.0 are one value, and so are two lists that are spaced differently.
std::string plainValue(std::string text) {
    if (const auto number = asNumber(text)) return fmt::format("{:.12g}", *number);
    if (text.starts_with('[')) std::erase(text, ' ');
    return text;
}

std::string lastWordOf(const std::string& key) {
    const std::string word = key.substr(key.rfind('.') + 1);
    return word == "torch_dtype"                                     ? "dtype"
           : word == "type" && key.find("rope") != std::string::npos ? "rope_type"
                                                                     : word;
}

bool isBookkeeping(const std::string& key) {
    static const std::regex kNoEffect(
        R"((^|\.)(transformers_version|architectures|initializer_range|id2label|label2id|auto_map|use_cache|transformers\.js_config|output_\w+|return_dict)($|\.))");
    return std::regex_search(key, kNoEffect);
}

/// Some releases of transformers spell these out, and others leave them unset.
bool isDefaultSetting(const std::string& name, const std::string& value) {
    static const std::vector<std::string> kDefaults = splitList(
        "assistant_confidence_threshold=0.4 assistant_lookbehind=10 diversity_penalty=0 do_sample=False "
        "early_stopping=False "
        "encoder_no_repeat_ngram_size=0 encoder_repetition_penalty=1 epsilon_cutoff=0 eta_cutoff=0 length_penalty=1 "
        "min_length=0 no_repeat_ngram_size=0 num_assistant_tokens=20 num_assistant_tokens_schedule=constant "
        "num_beam_groups=1 num_beams=1 num_return_sequences=1 remove_invalid_values=False repetition_penalty=1 "
        "return_dict_in_generate=False target_lookbehind=10 temperature=1 top_k=50 top_p=1 typical_p=1");
    return std::ranges::count(kDefaults, name + "=" + plainValue(value)) > 0;
}

}  // namespace

std::vector<Difference> differencesOf(const std::string& kind, const Settings& a, const Settings& b) {
    std::map<std::string, Difference> all;
    for (const auto& [name, value] : a) all[name].a = value;
    for (const auto& [name, value] : b) all[name].b = value;
    std::vector<Difference> differences;
    for (auto& [name, each] : all) {
        if (kind == "setting" && !(each.a && each.b) && isDefaultSetting(name, each.a.value_or(each.b.value_or(""))))
            continue;

        if (plainValue(each.a.value_or("null")) != plainValue(each.b.value_or("null")) && !isBookkeeping(name))
            differences.push_back({kind, name, std::move(each.a), std::move(each.b)});
    }
    return differences;
}

std::vector<Difference> configDifferences(const Settings& a, const Settings& b, bool needsBoth) {
    using Values = std::map<std::string, std::set<std::string>>;
    const auto valuesIn = [](const Settings& config) {
        Values values;
        for (const auto& [key, value] : config) {
            if (value != "null" && value != R"("default")") values[lastWordOf(key)].insert(plainValue(value));
        }
        return values;
    };
    Values inA = valuesIn(a);
    Values inB = valuesIn(b);
    std::vector<Difference> differences;
    std::set<std::string> moved;
    for (Difference& each : differencesOf("config", a, b)) {
        const std::string word = lastWordOf(each.name);
        if (each.a && each.b) {
            if (inA[word] != inB[word] || (*each.a != "null" && *each.b != "null"))
                differences.push_back(std::move(each));
            continue;
        }
        // Of a quantisation that only one has, the method says enough.
        if (each.name.starts_with("quantization_config.") && word != "quant_method" &&
            !(a.contains("quantization_config.quant_method") && b.contains("quantization_config.quant_method")))
            continue;
        const std::set<std::string>& others = each.a ? inB[word] : inA[word];
        const std::string value = plainValue(each.a ? *each.a : each.b.value_or(""));
        if (others.contains(value) || value == R"("default")" || (others.empty() && needsBoth)) continue;
        if (!others.empty() && !moved.insert(word).second) continue;
        if (!others.empty()) (each.a ? each.b : each.a) = fmt::to_string(fmt::join(others, " or "));
        differences.push_back(std::move(each));
    }
    return differences;
}

std::string describeChange(const Difference& difference) {
    constexpr size_t kLongest = 100;
    constexpr size_t kLead = 20;
    const std::string a = plainValue(difference.a.value_or("not set"));
    const std::string b = plainValue(difference.b.value_or("not set"));
    // Of two long values, it shows where they begin to differ.
    const auto same = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
    const size_t first = std::max(a.size(), b.size()) > kLongest && same > 2 * kLead ? same - kLead : 0;
    const auto shown = [&](const std::string& text) {
        return (first > 0 ? "…" : "") + toUtf8Lossy(text.substr(first, kLongest)) +
               (text.size() > first + kLongest ? "…" : "");
    };
    return fmt::format("{} is {} in the second, and {} in the first", difference.name, shown(b), shown(a));
}

std::string keyWithValue(const Settings& config, double value) {
    // Small whole numbers are axes and counts, which any key may have by chance.
    if (value == std::round(value) && std::abs(value) < 100) return "";
    std::set<std::string> words;
    for (const auto& [key, text] : config) {
        if (std::abs(asNumber(text).value_or(NAN) - value) <= 1e-6 * std::abs(value)) words.insert(lastWordOf(key));
    }
    return words.size() == 1 ? *words.begin() : "";
}

bool concernsAttention(const std::string& key) {
    static const std::regex kOfAttention("rope|rotary|window|attn|attention|layer_types|head|position|query");
    return std::regex_search(key, kOfAttention);
}

}  // namespace genscope
