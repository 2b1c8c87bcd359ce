#pragma once

#include "core/ssh/prompts.h"
#include "core/target/local_process.h"

namespace genscope::ssh {

/// How to get to a host.
struct Address {
    std::string host;    // as ssh takes it
    std::string python;  // there, after any launcher, as in "srun --gres=gpu:1 python3". Empty if it is to be found

    bool operator==(const Address&) const = default;
};

/// The user's ssh, logged in to a host, with genscope's relay at its other end.
class Login {
public:
    /// Sends the host genscope's package, unless its cache has that. Throws `InputError`, with what ssh said.
    Login(const Address& address, const Prompter& prompter, std::chrono::seconds patience, const Progress& progress);
    ~Login();
    Login(const Login&) = delete;
    Login& operator=(const Login&) = delete;

    const Channel& channel() const { return ssh_.channel(); }
    /// The relay's first message.
    const Message& greeting() const { return greeting_; }
    /// Gives ssh so long to end by itself, and then gives the last that it said.
    std::string end(std::chrono::milliseconds patience);

private:
    /// Gives the rest of the relay's next line. What else the login prints is skipped.
    std::string awaitMark(const Prompter& prompter, const Progress& progress);
    void awaitBytes(const Prompter& prompter, const Progress& progress);
    [[noreturn]] void fail();

    std::string host_;
    PromptDesk desk_;
    std::shared_ptr<Console> console_ = std::make_shared<Console>();
    LocalProcess ssh_;
    std::string said_;
    Message greeting_;
};

}  // namespace genscope::ssh
