#include "core/base/json.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/mapped_file.h"

namespace genscope {
namespace {

constexpr int kMaxDepth = 128;
constexpr size_t kMaxFileBytes = size_t{256} << 20;

std::string_view bareFloatAt(std::string_view text) {
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
        if (text.starts_with(word)) return word;
    }
    return {};
}

/// Returns the text with bare floats wrapped, or nothing if it has none. Also bounds the nesting.
std::string wrapBareFloats(std::string_view text, const Path& source) {
    std::string wrapped;
    size_t copied = 0;
    int depth = 0;
    bool inString = false;
    for (size_t at = 0; at < text.size(); ++at) {
        const char letter = text[at];
        if (inString) {
            at += letter == '\\' ? 1 : 0;
            inString = letter != '"';
        } else if (letter == '"') {
            inString = true;
        } else if (letter == '[' || letter == '{') {
            if (++depth > kMaxDepth) throw InputError(source, fmt::format("JSON nested over {} deep", kMaxDepth));
        } else if (letter == ']' || letter == '}') {
            --depth;
        } else if (const auto word = bareFloatAt(text.substr(at)); !word.empty()) {
            wrapped += fmt::format(R"({}{{"__float__":"{}"}})", text.substr(copied, at - copied), word);
            copied = at + word.size();
            at = copied - 1;
        }
    }
    if (copied > 0) wrapped += text.substr(copied);
    return wrapped;
}

}  // namespace

Json parseJson(std::string_view text, const Path& source) {
    const std::string wrapped = wrapBareFloats(text, source);
    try {
        return Json::parse(wrapped.empty() ? text : wrapped);
    } catch (const Json::exception& error) {
        throw InputError(source, "not valid JSON: " + jsonCause(error));
    }
}

Json readJsonFile(const Path& path) {
    const MappedFile file(path);
    if (file.bytes().size() > kMaxFileBytes) throw InputError(path, "a JSON file of over 256 MiB is not read");
    return parseJson(file.bytes(), path);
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
