#include <cstdlib>
#include <map>

#include <nlohmann/json.hpp>
#include <utf8proc.h>

#include "core/engine/text/pattern.h"
#include "core/engine/text/stages.h"

namespace genscope::text {
namespace {

std::string normalizeUnicode(const std::string& text, int form) {
    utf8proc_uint8_t* mapped = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &mapped,
                                     static_cast<utf8proc_option_t>(UTF8PROC_STABLE | form));
    const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(mapped, std::free);
    if (length < 0) throw std::runtime_error(utf8proc_errmsg(length));
    return {reinterpret_cast<const char*>(mapped), static_cast<size_t>(length)};
}

Normalizer normalizersOf(const Json& specs) {
    std::vector<Normalizer> stages;
    for (const Json& spec : specs) stages.push_back(makeNormalizer(spec));
    return [stages](std::string text) {
        for (const Normalizer& stage : stages) text = stage(std::move(text));
        return text;
    };
}

}  // namespace

Normalizer makeNormalizer(const Json& spec) {
    static const std::map<std::string, int> kForms{
        {"NFC", UTF8PROC_COMPOSE},
        {"NFD", UTF8PROC_DECOMPOSE},
        {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
        {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT},
    };
    if (spec.is_null()) return normalizersOf(Json::array());
    const std::string type = spec.at("type");
    if (type == "Sequence") return normalizersOf(spec.at("normalizers"));
    if (kForms.contains(type)) {
        return [form = kForms.at(type)](const std::string& text) { return normalizeUnicode(text, form); };
    }
    if (type == "Prepend") {
        return [prefix = spec.at("prepend").get<std::string>()](const std::string& text) {
            return text.empty() ? text : prefix + text;
        };
    }
    if (type == "Replace") {
        return [pattern = Pattern::fromSpec(spec.at("pattern")), content = spec.at("content").get<std::string>()](
                   const std::string& text) { return pattern.replaceAll(text, content); };
    }
    throw Unsupported("normalizer", type);
}

}  // namespace genscope::text
