#include "core/channel/channel.h"

#include <cerrno>
#include <utility>

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

namespace genscope {

bool Channel::send(const Message& message) const {
    std::string frame;
    const auto addSize = [&](std::uint64_t size) { frame.append(reinterpret_cast<const char*>(&size), sizeof size); };
    const auto add = [&](const std::string& bytes) {
        addSize(bytes.size());
        frame += bytes;
    };
    addSize(message.blobs.size());
    add(dumpJson(message.fields));
    std::ranges::for_each(message.blobs, add);
    return write(frame);
}

bool Channel::write(std::string_view bytes) const {
    for (std::string_view rest = bytes; !rest.empty();) {
        const ssize_t sent = ::send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return false;
        rest.remove_prefix(std::max<ssize_t>(sent, 0));
    }
    return true;
}

bool Channel::read(void* bytes, size_t count) const {
    for (size_t done = 0; done < count;) {
        const ssize_t got = recv(descriptor_, static_cast<char*>(bytes) + done, count - done, 0);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        done += std::max<ssize_t>(got, 0);
    }
    return true;
}

std::optional<Message> Channel::receive() const {
    // A user's script can write to this descriptor by mistake, so memory is taken only as the bytes arrive.
    const auto take = [&](std::string& bytes) {
        constexpr std::uint64_t kFirstPart = 1 << 20;
        std::uint64_t size = 0;
        if (!read(&size, sizeof size)) return false;
        for (size_t done = 0; done < size; done = bytes.size()) {
            bytes.resize(std::min<std::uint64_t>(size, std::max<std::uint64_t>(2 * done, kFirstPart)));
            if (!read(&bytes[done], bytes.size() - done)) return false;
        }
        return true;
    };
    std::uint64_t count = 0;
    std::string text;
    if (!read(&count, sizeof count) || !take(text)) return std::nullopt;
    Message message{Json::parse(text, nullptr, false)};
    if (!message.fields.is_object()) return std::nullopt;
    while (message.blobs.size() < count) {
        if (!take(message.blobs.emplace_back())) return std::nullopt;
    }
    return message;
}

bool Channel::isReady(int milliseconds) const {
    pollfd waiting{descriptor_, POLLIN, 0};
    return poll(&waiting, 1, milliseconds) > 0;
}

void Channel::setPatience(std::chrono::seconds patience) const {
    const timeval time{.tv_sec = patience.count()};
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(descriptor_, SOL_SOCKET, option, &time, sizeof time);
}

void Channel::cut() const {
    shutdown(descriptor_, SHUT_RDWR);
}

void Channel::close() {
    if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
}

}  // namespace genscope
