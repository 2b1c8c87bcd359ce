#pragma once

#include <string>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

/// Whether a file with these bytes is text, in UTF-8, UTF-16, UTF-32 or an 8-bit code page.
bool looksLikeText(std::string_view bytes);

/// A text file's content without a byte order mark, and with UTF-16 and UTF-32 turned into UTF-8. The result points
/// into `bytes` or `storage`. Refuses over 256 MiB. Errors name `file`.
std::string_view decodeText(std::string_view bytes, std::string& storage, const Path& file);

}  // namespace genscope
