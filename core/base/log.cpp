#include "core/base/log.h"

#include <mutex>

#include <spdlog/cfg/env.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "core/base/strings.h"

namespace genscope::log {
namespace {

struct ListenerSink final : spdlog::sinks::base_sink<std::mutex> {
    using base_sink::mutex_;
    std::function<void(std::string_view)> listener;

    void sink_it_(const spdlog::details::log_msg& line) override {
        if (listener) listener(fmt::format("{}: {}", spdlog::level::to_string_view(line.level), line.payload));
    }
    void flush_() override {}
};

const auto listenerSink = std::make_shared<ListenerSink>();

void write(spdlog::level::level_enum level, std::string_view message) {
    static const auto logger = [] {
        auto created = spdlog::stderr_color_mt("genscope");
        created->set_pattern("%^%l%$: %v");
        created->sinks().push_back(listenerSink);
        spdlog::cfg::load_env_levels();
        return created;
    }();
    if (logger->should_log(level)) logger->log(level, "{}", printable(message));
}

}  // namespace

void relay(std::string_view line) {
    const std::scoped_lock lock(listenerSink->mutex_);
    if (listenerSink->listener) listenerSink->listener(line);
}

void listen(std::function<void(std::string_view)> listener) {
    const std::scoped_lock lock(listenerSink->mutex_);
    listenerSink->listener = std::move(listener);
}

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
