#include "core/base/strings.h"

#include <array>
#include <charconv>

#include <fmt/format.h>

#include "core/base/error.h"

namespace genscope {
namespace {

/// Calls `visit(character, isValid)` for each character of `text`.
template <typename Visit>
void forEachCharacter(std::string_view text, Visit visit) {
    while (!text.empty()) {
        const int length = utf8Length(text);
        const auto size = static_cast<size_t>(length > 0 ? length : -length);
        visit(text.substr(0, size), length > 0);
        text.remove_prefix(size);
    }
}

bool isControl(std::string_view character) {
    const auto first = static_cast<unsigned char>(character[0]);
    return first < 0x20 || first == 0x7F || (first == 0xC2 && static_cast<unsigned char>(character[1]) < 0xA0);
}

std::string escaped(std::string_view bytes, bool keepLines) {
    std::string text;
    forEachCharacter(bytes, [&](std::string_view character, bool valid) {
        if (character == "\n" || character == "\t") {
            text += keepLines ? character : character == "\n" ? "\\n" : "\\t";
        } else if (valid && !isControl(character)) {
            text += character;
        } else {
            for (const char byte : character) text += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
        }
    });
    return text;
}

}  // namespace

int utf8Length(std::string_view text) {
    const auto first = static_cast<unsigned char>(text[0]);
    if (first < 0x80) return 1;
    if (first < 0xC2 || first > 0xF4) return -1;
    const int length = first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
    // The second byte's range excludes overlong forms, surrogates and values past U+10FFFF.
    unsigned low = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    unsigned high = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    for (int at = 1; at < length; ++at) {
        if (static_cast<size_t>(at) == text.size()) return -at;
        const auto byte = static_cast<unsigned char>(text[at]);
        if (byte < low || byte > high) return -at;
        low = 0x80;
        high = 0xBF;
    }
    return length;
}

bool isUtf8(std::string_view text) {
    bool whole = true;
    forEachCharacter(text, [&](std::string_view, bool valid) { whole = whole && valid; });
    return whole;
}

std::string toUtf8Lossy(std::string_view bytes) {
    std::string text;
    forEachCharacter(bytes, [&](std::string_view character, bool valid) { text += valid ? character : "\uFFFD"; });
    return text;
}

std::string printable(std::string_view bytes) {
    return escaped(bytes, false);
}

std::string printableLines(std::string_view bytes) {
    return escaped(bytes, true);
}

std::string formatBytes(std::int64_t bytes) {
    constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB"};
    auto size = static_cast<double>(bytes);
    size_t unit = 0;
    for (; size >= 999.5 && unit + 1 < kUnits.size(); ++unit) size /= 1000;
    return fmt::format("{:.3g} {}", size, kUnits[unit]);
}

std::string countOf(std::int64_t count, std::string_view noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::vector<std::string> splitList(std::string_view text) {
    constexpr std::string_view kSeparators = ", \t\r\n";
    std::vector<std::string> words;
    for (size_t at = text.find_first_not_of(kSeparators); at < text.size();
         at = text.find_first_not_of(kSeparators, at)) {
        at += words.emplace_back(text.substr(at, text.find_first_of(kSeparators, at) - at)).size();
    }
    return words;
}

std::optional<std::int64_t> parseInteger(std::string_view text) {
    std::int64_t value = 0;
    const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
    return parsed.ec == std::errc() && parsed.ptr == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::vector<std::int64_t> parseIds(std::string_view text) {
    std::string_view list = text;
    if (list.starts_with('[') && list.ends_with(']')) list = list.substr(1, list.size() - 2);
    std::vector<std::int64_t> ids;
    for (const std::string& word : splitList(list)) {
        const auto id = parseInteger(word);
        if (!id) throw InputError(word, "not a token id; write ids like 1,2,3");
        ids.push_back(*id);
    }
    return ids;
}

}  // namespace genscope
