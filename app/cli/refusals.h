#pragma once

#include <exception>
#include <string>

namespace genscope::cli {

/// The error's message, with the flag that it is about or that gets round it. The core names none, since the window
/// shows its messages too.
std::string describeRefusal(const std::exception& error);

}  // namespace genscope::cli
