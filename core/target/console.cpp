#include "core/target/console.h"

#include <system_error>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/strings.h"

namespace genscope {

Console::Console() {
    // The input is a socket, since writing to a pipe that nobody reads raises a signal.
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, input_.data()) != 0 || pipe2(output_.data(), O_CLOEXEC) != 0)
        throw std::system_error(errno, std::generic_category(), "the program's streams");
    reader_ = std::jthread([this](const std::stop_token& stop) { gather(stop); });
}

Console::~Console() {
    reader_ = {};
    for (const int descriptor : {input_[0], input_[1], output_[0], output_[1]}) close(descriptor);
}

void Console::gather(const std::stop_token& stop) {
    constexpr size_t kMostKept = size_t{1} << 18;
    constexpr int kMillisecondsBetweenReads = 20;
    std::string buffer(size_t{1} << 16, '\0');
    // A pipe holds no more than the buffer does, so one read after the stop empties it.
    for (bool isLast = false; !isLast;) {
        isLast = stop.stop_requested();
        pollfd waiting{output_[0], POLLIN, 0};
        if (poll(&waiting, 1, isLast ? 0 : kMillisecondsBetweenReads) <= 0) continue;
        const ssize_t count = read(output_[0], buffer.data(), buffer.size());
        const std::scoped_lock lock(lock_);
        printed_.append(buffer, 0, std::max<ssize_t>(count, 0));
        if (printed_.size() > kMostKept) printed_.erase(0, printed_.size() - kMostKept / 2);
    }
}

std::string Console::takeOutput() {
    const std::scoped_lock lock(lock_);
    return std::exchange(printed_, {});
}

std::string Console::drain() {
    reader_ = {};
    return takeOutput();
}

bool Console::type(std::string_view text) const {
    return send(input_[0], text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(text);
}

void Console::endInput() const {
    shutdown(input_[0], SHUT_WR);
}

std::string lastLineOf(std::string_view printed) {
    constexpr size_t kLongest = 400;
    printed = printed.substr(0, printed.find_last_not_of("\r\n ") + 1);
    return toUtf8Lossy(printed.substr(printed.rfind('\n') + 1).substr(0, kLongest));
}

}  // namespace genscope
