#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

/// Commands for a POSIX shell. The recorder's shell.py writes the same forms.
namespace genscope {

/// Stands in a word for the home folder of whoever runs the command. No real argument holds this byte.
inline constexpr std::string_view kHomeInWord{"\0", 1};

/// Quoted so that a shell reads back exactly these bytes, and so that it is safe to print.
std::string shellWord(std::string_view text);
std::string joinCommand(std::span<const std::string> words);

/// Undoes `joinCommand`. Any other syntax of the shell's is taken as plain text.
std::vector<std::string> splitCommand(std::string_view command);

}  // namespace genscope
