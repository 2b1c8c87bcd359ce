#pragma once

#include <string>
#include <string_view>

/// Byte-level vocabularies spell each of the 256 bytes with one visible character: a space is "Ġ".
namespace genscope::text {

std::string spellBytes(std::string_view bytes);

/// The inverse. A token with any other character in it, such as an added token, comes back unchanged.
std::string unspellBytes(std::string_view token);

}  // namespace genscope::text
