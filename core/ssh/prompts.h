#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/base/progress.h"
#include "core/channel/channel.h"

/// ssh's questions to the user. It puts them to the program that SSH_ASKPASS names, which hands them back to us.
namespace genscope::ssh {

struct Prompt {
    enum class Kind : std::uint8_t {
        Secret,    // a password, a passphrase or a code
        Question,  // that wants "yes" or "no"
        Notice,    // such as to touch a key; it needs no answer
    };

    Kind kind = Kind::Secret;
    std::string text;
};

/// Gives the answer, which goes straight to ssh and is not kept. It throws `Cancelled` if the user gives none.
using Prompter = std::function<std::string(const Prompt&, const Progress&)>;

/// Asks on the terminal. Empty if there is none.
Prompter terminalPrompter();

/// Takes the questions of one ssh. Only this user's processes can reach it.
class PromptDesk {
public:
    PromptDesk();
    ~PromptDesk();
    PromptDesk(const PromptDesk&) = delete;
    PromptDesk& operator=(const PromptDesk&) = delete;

    /// For ssh's environment.
    std::map<std::string, std::string> variables() const;
    /// If a question is waiting.
    void answerOne(const Prompter& prompter, const Progress& progress) const;

private:
    int listener_;
    std::string address_;
};

/// If ssh has started this program to ask something, this does that, and gives the exit status.
std::optional<int> passOnPrompt(int argc, char** argv);

}  // namespace genscope::ssh
