#include "core/base/json.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/mapped_file.h"
#include "core/base/text_encoding.h"

namespace genscope {
namespace {

constexpr int kMaxDepth = 128;
constexpr size_t kMaxValues = 30'000'000;

std::string_view bareFloatAt(std::string_view text) {
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
        if (text.starts_with(word)) return word;
    }
    return {};
}

/// Calls `visit(at)` for each character outside a string.
template <typename Visit>
void forEachOutsideStrings(std::string_view text, Visit visit) {
    for (size_t at = 0; at < text.size(); ++at) {
        if (text[at] != '"') {
            visit(at);
            continue;
        }
        for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
    }
}

/// Refuses what is too deep or too large before any of it is built. Returns whether it may hold a bare float.
bool checkLimits(std::string_view text, const Path& source) {
    int64_t depth = 0;
    size_t values = 0;
    size_t floats = 0;
    forEachOutsideStrings(text, [&](size_t at) {
        switch (text[at]) {
            case '[':
            case '{': ++depth; [[fallthrough]];
            case ',': ++values; break;
            case ']':
            case '}': --depth; return;
            case 'I':
            case 'a':
                floats += bareFloatAt(text.substr(text[at] == 'a' && at > 0 ? at - 1 : at)).empty() ? 0 : 1;
                break;
            default: return;
        }
        if (depth > kMaxDepth) throw InputError(source, fmt::format("JSON nested over {} deep", kMaxDepth));
        if (values + floats > kMaxValues) throw InputError(source, "JSON of over 30 million values is not read");
    });
    return floats > 0;
}

std::string wrapBareFloats(std::string_view text) {
    std::string wrapped;
    size_t copied = 0;
    forEachOutsideStrings(text, [&](size_t at) {
        const std::string_view word = at < copied ? "" : bareFloatAt(text.substr(at));
        if (word.empty()) return;
        wrapped += fmt::format(R"({}{{"__float__":"{}"}})", text.substr(copied, at - copied), word);
        copied = at + word.size();
    });
    return wrapped.append(text.substr(copied));
}

}  // namespace

Json parseJson(std::string_view text, const Path& source) {
    const std::string wrapped = checkLimits(text, source) ? wrapBareFloats(text) : "";
    try {
        return Json::parse(wrapped.empty() ? text : wrapped);
    } catch (const Json::exception& error) {
        throw InputError(source, "not valid JSON: " + jsonCause(error));
    }
}

void requireJsonLimits(std::string_view text, const Path& source) {
    checkLimits(text, source);
}

Json readJsonFile(const Path& path) {
    const std::string text = decodeText(MappedFile(path).bytes(), path);
    return parseJson(text, path);
}

std::string dumpJson(const Json& value) {
    return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string jsonCause(const std::exception& error) {
    constexpr size_t kMaxLength = 200;
    const std::string_view message = error.what();
    const size_t tagEnd = message.starts_with("[json.") ? message.find("] ") + 2 : 0;
    return std::string(message.substr(tagEnd, kMaxLength));
}

}  // namespace genscope
