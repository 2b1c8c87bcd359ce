#include "core/base/shell.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

constexpr std::string_view kHomeVariable = "\"$HOME\"";
constexpr std::string_view kBytesBegin = "\"$(printf '";
constexpr std::string_view kBytesEnd = "')\"";

std::string inQuotes(std::string_view text) {
    const auto isSafe = [](unsigned char c) {
        return std::isalnum(c) != 0 || std::string_view("_-./:=,@%+").find(static_cast<char>(c)) != std::string::npos;
    };
    if (std::ranges::all_of(text, isSafe)) return std::string(text);
    std::string quoted = "'";
    for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
    return quoted + "'";
}

/// Takes the text up to `end` from `rest`, and that too.
std::string_view takeUntil(std::string_view& rest, std::string_view end) {
    const std::string_view taken = rest.substr(0, rest.find(end));
    rest.remove_prefix(std::min(taken.size() + end.size(), rest.size()));
    return taken;
}

bool takePrefix(std::string_view& rest, std::string_view prefix) {
    if (!rest.starts_with(prefix)) return false;
    rest.remove_prefix(prefix.size());
    return true;
}

std::string fromOctal(std::string_view escapes) {
    std::string bytes;
    while (!escapes.empty()) {
        const std::string digits(takeUntil(escapes, "\\"));
        unsigned char byte = 0;
        if (std::from_chars(digits.data(), digits.data() + digits.size(), byte, 8).ec == std::errc())
            bytes += static_cast<char>(byte);
    }
    return bytes;
}

}  // namespace

std::string shellWord(std::string_view text) {
    if (text.empty()) return "''";
    std::string word;
    std::string plain;
    while (!text.empty()) {
        const std::string_view character = text.substr(0, utf8Length(text));
        text.remove_prefix(character.size());
        if (printableLines(character) == character) {
            plain += character;
            continue;
        }
        word += inQuotes(std::exchange(plain, {}));
        if (character == kHomeInWord) {
            word += kHomeVariable;
            continue;
        }
        word += kBytesBegin;
        for (const char byte : character) word += fmt::format("\\{:03o}", static_cast<unsigned char>(byte));
        word += kBytesEnd;
    }
    return word + inQuotes(plain);
}

std::string joinCommand(std::span<const std::string> words) {
    std::string command;
    for (const std::string& word : words) command += (command.empty() ? "" : " ") + shellWord(word);
    return command;
}

std::vector<std::string> splitCommand(std::string_view command) {
    std::vector<std::string> words;
    for (bool isInWord = false; !command.empty();) {
        if (takePrefix(command, " ")) {
            isInWord = false;
            continue;
        }
        std::string& word = std::exchange(isInWord, true) ? words.back() : words.emplace_back();
        if (takePrefix(command, kHomeVariable)) {
            word += kHomeInWord;
        } else if (takePrefix(command, kBytesBegin)) {
            word += fromOctal(takeUntil(command, kBytesEnd));
        } else if (takePrefix(command, "'")) {
            word += takeUntil(command, "'");
        } else if (takePrefix(command, "\"")) {
            word += takeUntil(command, "\"");
        } else {
            if (command.size() > 1) takePrefix(command, "\\");
            word += command.front();
            command.remove_prefix(1);
        }
    }
    return words;
}

}  // namespace genscope
