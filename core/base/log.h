#pragma once

#include <string_view>

/// The log goes to standard error. SPDLOG_LEVEL=debug shows every step.
namespace genscope::log {

void debug(std::string_view message);
void info(std::string_view message);
void warn(std::string_view message);

}  // namespace genscope::log
