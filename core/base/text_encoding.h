#pragma once

#include <string>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

/// `encoding` is one of ICU's names. Each broken character becomes U+FFFD.
std::string toUtf8(std::string_view bytes, const char* encoding);

/// A text file's content as UTF-8, without its byte order mark. Refuses over 256 MiB. Errors name `file`.
std::string decodeText(std::string_view bytes, const Path& file);

/// Whether these bytes start as text does, with none of the control characters that binary files are full of.
bool looksLikeText(std::string_view bytes);

}  // namespace genscope
