#pragma once

#include <string>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

/// A text file's content as UTF-8, by its byte order mark. Other bytes stay as they are, so a table's numbers survive
/// labels in a code page. Refuses over 256 MiB. Errors name `file`.
std::string decodeText(std::string_view bytes, const Path& file);

}  // namespace genscope
