#include "core/target/local_process.h"

#include <array>
#include <csignal>
#include <cstring>

#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

namespace genscope {
namespace {

std::vector<char*> pointersTo(std::vector<std::string>& words) {
    std::vector<char*> pointers(words.size() + 1);
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
    return pointers;
}

}  // namespace

LocalProcess::LocalProcess(const Launch& launch, ChannelAt place) : leadsGroup_(launch.console != nullptr) {
    const Path& program = launch.program;
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
        throw std::system_error(errno, std::generic_category(), program);
    channel_.emplace(ends[0]);
    const Channel theirs(ends[1]);
    std::vector<std::string> words{program};
    // The wheel's old glibc cannot change the folder as it spawns.
    if (!launch.folder.empty()) words = {"/bin/sh", "-c", R"(cd -- "$0" && exec "$@")", launch.folder, program};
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
    if (place == ChannelAt::StandardStreams) {
        for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
            posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
        posix_spawn_file_actions_adddup2(&actions, launch.console->output(), STDERR_FILENO);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
        // POSIX_SPAWN_SETSID, which the wheel's old glibc has no name for, and refuses.
        constexpr short kOwnSession = 0x80;
        posix_spawnattr_setflags(&attributes, kOwnSession);
    } else {
        if (launch.console) {
            posix_spawn_file_actions_adddup2(&actions, launch.console->input(), STDIN_FILENO);
            posix_spawn_file_actions_adddup2(&actions, launch.console->output(), STDERR_FILENO);
            posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
        }
        if (launch.console || launch.printsToError)
            posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
        posix_spawn_file_actions_adddup2(&actions, ends[1], kChannelDescriptor);
    }
    const int code = posix_spawn(&process_, words[0].c_str(), &actions, &attributes, pointersTo(words).data(),
                                 pointersTo(variables).data());
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (code != 0) throw InputError(program, std::string("it cannot be started: ") + std::strerror(code));
}

void LocalProcess::kill() {
    if (!status_) ::kill(leadsGroup_ ? -process_ : process_, SIGKILL);
}

std::optional<int> LocalProcess::status() {
    int status = 0;
    if (!status_ && waitpid(process_, &status, WNOHANG) != 0) status_ = status;
    return status_;
}

}  // namespace genscope
