#include "core/target/child.h"

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/base/log.h"

namespace genscope {
namespace {

using Clock = std::chrono::steady_clock;

/// A child that takes longer than this to give up a question is killed.
constexpr std::chrono::seconds kPatience{30};
constexpr int kMillisecondsBetweenLooks = 40;

std::vector<char*> pointersTo(std::vector<std::string>& words) {
    std::vector<char*> pointers(words.size() + 1);
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
    return pointers;
}

}  // namespace

Child::Child(const Launch& launch)
    : name_(launch.program.filename()), patience_(launch.patience), leadsGroup_(launch.console != nullptr) {
    const Path& program = launch.program;
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
        throw std::system_error(errno, std::generic_category(), name_);
    channel_.emplace(ends[0]);
    const Channel theirs(ends[1]);
    std::vector<std::string> words{program};
    words.insert(words.end(), launch.arguments.begin(), launch.arguments.end());
    std::vector<std::string> variables;
    for (const auto& [name, value] : launch.variables) variables.push_back(fmt::format("{}={}", name, value));
    for (char** each = environ; *each != nullptr; ++each) {
        if (!launch.variables.contains(std::string(*each, std::strcspn(*each, "=")))) variables.emplace_back(*each);
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    if (launch.console) {
        posix_spawn_file_actions_adddup2(&actions, launch.console->input(), STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, launch.console->output(), STDERR_FILENO);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    }
    if (launch.console || launch.printsToError)
        posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], kChannelDescriptor);
    const int code = posix_spawn(&process_, program.c_str(), &actions, &attributes, pointersTo(words).data(),
                                 pointersTo(variables).data());
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (code != 0) throw InputError(program, std::string("it cannot be started: ") + std::strerror(code));
}

Child::~Child() {
    if (isAlive_) reap();
}

void Child::kill() const {
    ::kill(leadsGroup_ ? -process_ : process_, SIGKILL);
}

int Child::reap() {
    channel_->close();
    int status = 0;
    for (const auto last = Clock::now() + patience_; waitpid(process_, &status, WNOHANG) == 0;) {
        if (Clock::now() > last) kill();
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return status;
}

void Child::throwDeath() {
    if (isAlive_) {
        constexpr int kCannotLoad = 127;
        const int status = reap();
        const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
        const char* hint = signal == SIGKILL  ? ", which happens when memory runs out"
                           : signal == SIGBUS ? ", which happens when the weights file changes while it is in use"
                           : WEXITSTATUS(status) == kCannotLoad ? ", which happens when LibTorch cannot be loaded"
                                                                : "";
        death_ = signal != 0 ? fmt::format("{} was ended by signal {} ({}){}.", name_, signal, strsignal(signal), hint)
                             : fmt::format("{} ended with status {}{}.", name_, WEXITSTATUS(status), hint);
        isAlive_ = false;
    }
    throw std::runtime_error(death_);
}

std::optional<int> Child::finish(const Message& order, const Progress& progress) {
    channel_->send(order);
    int status = 0;
    try {
        while (waitpid(process_, &status, WNOHANG) == 0) {
            report(progress, 0, 1);
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } catch (const Cancelled&) {
        kill();
        throw;
    }
    isAlive_ = false;
    return WIFEXITED(status) ? std::optional(WEXITSTATUS(status)) : std::nullopt;
}

Message Child::ask(const Message& question, const Progress& progress) {
    const std::scoped_lock lock(turn_);
    if (!isAlive_ || !channel_->send(question)) throwDeath();
    double share = 0;
    std::optional<Clock::time_point> cancelled;
    while (true) {
        if (channel_->isReady(kMillisecondsBetweenLooks)) {
            std::optional<Message> message = channel_->receive();
            if (!message) throwDeath();
            const Json& fields = message->fields;
            const std::string kind = fields.at("is");
            if (kind == "answer") return std::move(*message);
            if (kind == "cancelled") throw Cancelled();
            if (kind == "no_memory") throw std::bad_alloc();
            if (kind == "refusal") throw InputError(fields.at("subject").get<std::string>(), fields.at("cause"));
            if (kind == "unsupported") throw Unsupported(fields.at("subject").get<std::string>(), fields.at("cause"));
            if (kind == "untrusted") throw Untrusted(fields.at("subject").get<std::string>(), fields.at("cause"));
            if (kind == "error") throw std::runtime_error(fields.at("text").get<std::string>());
            if (kind == "log") log::relay(fields.at("text").get<std::string>());
            share = fields.value("share", share);
        }
        try {
            if (progress && !cancelled) progress(share);
        } catch (const Cancelled&) {
            // One that is loading has nothing to lose, and may be deep in a library.
            if (question.fields.at("do") == "load") {
                kill();
                throw;
            }
            cancelled = Clock::now();
            channel_->send({{{"do", "cancel"}}});
        }
        if (cancelled && Clock::now() > *cancelled + kPatience) kill();
    }
}

}  // namespace genscope
