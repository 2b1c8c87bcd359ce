#include "core/base/log.h"

#include <spdlog/cfg/env.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "core/base/strings.h"

namespace genscope::log {
namespace {

void write(spdlog::level::level_enum level, std::string_view message) {
    static const auto logger = [] {
        auto created = spdlog::stderr_color_mt("genscope");
        created->set_pattern("%^%l%$: %v");
        spdlog::cfg::load_env_levels();
        return created;
    }();
    if (logger->should_log(level)) logger->log(level, "{}", printable(message));
}

}  // namespace

void debug(std::string_view message) {
    write(spdlog::level::debug, message);
}

void info(std::string_view message) {
    write(spdlog::level::info, message);
}

void warn(std::string_view message) {
    write(spdlog::level::warn, message);
}

}  // namespace genscope::log
