#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include <sys/types.h>

#include "core/base/progress.h"
#include "core/target/channel.h"
#include "core/target/console.h"

namespace genscope {

/// How a child is started.
struct Launch {
    Path program;
    std::vector<std::string> arguments;
    bool printsToError = false;         // its standard output goes to standard error
    std::shared_ptr<Console> console;   // takes all three of its streams, and makes it the leader of a process group
    std::chrono::seconds patience{30};  // it is killed if it takes longer to end once its channel closes
    std::map<std::string, std::string> variables;  // that are added to its environment
};

/// A checkpoint comes with code that must be run to load it, and the user has not agreed to that.
class Untrusted : public InputError {
public:
    using InputError::InputError;
};

/// A child process that answers messages. It ends when its channel closes, so it cannot outlive this one.
class Child {
public:
    explicit Child(const Launch& launch);
    ~Child();
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;

    /// Waits for the answer. Throws what the child threw, or why it died. If `progress` throws, the child is asked to
    /// stop.
    Message ask(const Message& question, const Progress& progress = {});
    /// For a child that takes one order and answers by ending. Gives its exit status, or nothing if a signal ended it.
    /// If `progress` throws, the child is killed.
    std::optional<int> finish(const Message& order, const Progress& progress);
    bool isAlive() const { return isAlive_; }

private:
    void kill() const;
    /// Gives its status.
    int reap();
    [[noreturn]] void throwDeath();

    std::string name_;
    std::chrono::seconds patience_;
    bool leadsGroup_;
    pid_t process_ = 0;
    std::optional<Channel> channel_;
    std::mutex turn_;
    std::atomic<bool> isAlive_ = true;
    std::string death_;
};

}  // namespace genscope
