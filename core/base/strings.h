#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace genscope {

/// The length of the UTF-8 character that `text` starts with, or 1 for a stray byte.
int utf8Length(std::string_view text);

bool isUtf8(std::string_view text);

/// Replaces each broken character with U+FFFD, as Python's and Rust's lossy decoders do.
std::string toUtf8Lossy(std::string_view bytes);

/// Spells control characters and stray bytes as escapes (\n, \x1b), so that they show, and can neither drive a terminal
/// nor turn the text around them backwards.
std::string printable(std::string_view bytes);

/// The same, but line breaks and tabs are kept.
std::string printableLines(std::string_view bytes);

/// Unless the list has it already.
void addOnce(std::vector<std::string>& list, const std::string& line);

/// "548 MB"
std::string formatBytes(std::int64_t bytes);

/// "1 row", "3 rows"
std::string countOf(std::int64_t count, std::string_view noun);

/// The words between commas or spaces.
std::vector<std::string> splitList(std::string_view text);

/// Nothing unless all of `text` is one integer.
std::optional<std::int64_t> parseInteger(std::string_view text);

/// "1,2,3", or a list as Python prints it. Throws `InputError` for anything else.
std::vector<std::int64_t> parseIds(std::string_view text);

}  // namespace genscope
