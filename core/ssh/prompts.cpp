#include "core/ssh/prompts.h"

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/strings.h"
#include "core/target/host.h"

namespace genscope::ssh {
namespace {

constexpr const char* kDeskVariable = "GENSCOPE_PROMPT_DESK";
constexpr size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;  // an abstract name, which no file has

bool isOwnUsers(int connection) {
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == getuid();
}

Prompt::Kind kindOf(const std::string& hint, const std::string& text) {
    if (hint == "none") return Prompt::Kind::Notice;
    const bool wantsYes = text.find("(yes/no") != std::string::npos || text.find("type 'yes'") != std::string::npos;
    return hint == "confirm" || wantsYes ? Prompt::Kind::Question : Prompt::Kind::Secret;
}

}  // namespace

Prompter terminalPrompter() {
    constexpr const char* kTerminal = "/dev/tty";
    if (!std::ifstream(kTerminal)) return {};
    return [](const Prompt& prompt, const Progress&) {
        const std::string text = printableLines(prompt.text);
        std::string answer;
        if (prompt.kind == Prompt::Kind::Secret) {
            const char* typed = getpass(text.c_str());
            if (typed == nullptr) throw Cancelled();
            return std::string(typed);
        }
        std::ofstream(kTerminal) << text << (prompt.kind == Prompt::Kind::Notice ? "\n" : "");
        if (prompt.kind == Prompt::Kind::Question) std::getline(std::ifstream(kTerminal), answer);
        return answer;
    };
}

PromptDesk::PromptDesk() : listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
    sockaddr_un address{.sun_family = AF_UNIX};
    auto* general = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    // Given no name, the system makes one up.
    if (bind(listener_, general, sizeof address.sun_family) != 0 || listen(listener_, 4) != 0 ||
        getsockname(listener_, general, &size) != 0) {
        const int error = errno;
        close(listener_);
        throw std::system_error(error, std::generic_category(), "ssh's prompts");
    }
    address_.assign(&address.sun_path[1], size - kNameOffset);
}

PromptDesk::~PromptDesk() {
    close(listener_);
}

std::map<std::string, std::string> PromptDesk::variables() const {
    return {{"SSH_ASKPASS", ownFolder() / "genscope-cli"}, {"SSH_ASKPASS_REQUIRE", "force"}, {kDeskVariable, address_}};
}

void PromptDesk::answerOne(const Prompter& prompter, const Progress& progress) const {
    const int connection = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
    const Channel channel(connection);
    const auto question = connection >= 0 && isOwnUsers(connection) ? channel.receive() : std::nullopt;
    if (!question) return;
    const std::string text = question->fields.at("text");
    channel.send({.blobs = {prompter({kindOf(question->fields.at("hint"), text), text}, progress)}});
}

std::optional<int> passOnPrompt(int argc, char** argv) {
    const char* desk = std::getenv(kDeskVariable);
    if (desk == nullptr || argc != 2) return std::nullopt;
    sockaddr_un address{.sun_family = AF_UNIX};
    const size_t length = std::string_view(desk).copy(&address.sun_path[1], sizeof address.sun_path - 1);
    const int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    const Channel channel(connection);
    if (connect(connection, reinterpret_cast<sockaddr*>(&address), kNameOffset + length) != 0 ||
        !isOwnUsers(connection))
        return 1;
    const char* hint = std::getenv("SSH_ASKPASS_PROMPT");
    channel.send({{{"text", argv[1]}, {"hint", hint != nullptr ? hint : ""}}});
    const auto answer = channel.receive();
    return answer && !answer->blobs.empty() && std::puts(answer->blobs.front().c_str()) >= 0 ? 0 : 1;
}

}  // namespace genscope::ssh
