#pragma once

#include <string>
#include <string_view>

/// The home folder's path holds its owner's name, so traces have ~ in its place.
namespace genscope {

/// With `mark` for each path of this user's home folder in the text.
std::string withHomeShortened(std::string_view text, std::string_view mark = "~");

/// For a path that may start with ~/.
std::string withHomeExpanded(std::string_view path);

}  // namespace genscope
