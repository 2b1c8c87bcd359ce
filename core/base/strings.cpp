#include "core/base/strings.h"

#include <array>
#include <charconv>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include "core/base/error.h"
#include "core/base/json.h"

namespace genscope {
namespace {

/// The code point that `text` starts with, and its length in bytes. A stray byte is -1.
std::pair<int, int> firstCharacter(std::string_view text) {
    rapidjson::MemoryStream stream(text.data(), text.size());
    unsigned point = 0;
    if (!rapidjson::UTF8<>::Decode(stream, &point)) return {-1, 1};
    return {static_cast<int>(point), static_cast<int>(stream.Tell())};
}

/// The line and paragraph separators, Unicode's Bidi_Control, and a byte order mark.
bool isUnseenFormatting(int point) {
    return point == 0x061C || point == 0x200E || point == 0x200F || (point >= 0x2028 && point <= 0x202E) ||
           (point >= 0x2066 && point <= 0x2069) || point == 0xFEFF;
}

std::string escaped(std::string_view bytes, bool keepLines) {
    std::string text;
    while (!bytes.empty()) {
        const auto [point, length] = firstCharacter(bytes);
        const std::string_view character = bytes.substr(0, length);
        bytes.remove_prefix(length);
        if (point == '\n' || point == '\t') {
            text += keepLines ? character : point == '\n' ? "\\n" : "\\t";
        } else if (isUnseenFormatting(point)) {
            text += fmt::format("\\u{:04x}", point);
        } else if (point >= ' ' && (point < 0x7F || point > 0x9F)) {
            text += character;
        } else {
            for (const char byte : character) text += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
        }
    }
    return text;
}

}  // namespace

int utf8Length(std::string_view text) {
    return firstCharacter(text).second;
}

bool isUtf8(std::string_view text) {
    while (!text.empty()) {
        const auto [point, length] = firstCharacter(text);
        if (point < 0) return false;
        text.remove_prefix(length);
    }
    return true;
}

std::string toUtf8Lossy(std::string_view bytes) {
    // nlohmann's writer ends a broken character where Python does. RapidJSON's decoder would take the next one with it.
    return isUtf8(bytes) ? std::string(bytes) : Json::parse(dumpJson(bytes)).get<std::string>();
}

std::string printable(std::string_view bytes) {
    return escaped(bytes, false);
}

std::string printableLines(std::string_view bytes) {
    return escaped(bytes, true);
}

void addOnce(std::vector<std::string>& list, const std::string& line) {
    if (std::ranges::count(list, line) == 0) list.push_back(line);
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
