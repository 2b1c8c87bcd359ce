#pragma once

#include <atomic>
#include <mutex>

#include "core/target/host.h"

namespace genscope {

/// A checkpoint comes with code that must be run to load it, and the user has not agreed to that.
class Untrusted : public InputError {
public:
    using InputError::InputError;
};

/// Throws what the sender of this reply threw, if it tells of a failure.
void throwIfFailed(const Message& reply);

/// Questions of which each is asked only if all went well with the one before.
struct Questions {
    /// Nothing once there are no more.
    std::function<std::optional<Message>()> next;
    /// Takes each answer in turn, and says whether more are wanted. Those that were sent ahead still come.
    std::function<bool(Message)> answered;
    /// How many may be on their way at once, to a child whose `roundTrip` is known. While one is, `answered` must not
    /// ask the child anything.
    std::function<int64_t()> mostAtOnce = [] { return 1; };
};

/// A child process that answers messages. It ends when its channel closes, so it cannot outlive this one.
class Child {
public:
    Child(Host& host, const Launch& launch);
    ~Child();
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;

    Process& process() { return *process_; }

    /// Waits for the answer. Throws what the child threw, or why it died. If `progress` throws, the child is asked to
    /// stop.
    Message ask(const Message& question, const Progress& progress = {});
    void askInTurn(const Questions& questions, const Progress& progress);
    /// For a child that takes one order and answers by ending. Gives its exit status, or nothing if a signal ended it.
    /// If `progress` throws, the child is killed.
    std::optional<int> finish(const Message& order, const Progress& progress);
    bool isAlive() const { return isAlive_ && process_->loss().empty(); }

private:
    struct Wait;

    Message awaitReply(Wait& wait);
    /// Gives its status.
    int reap();
    [[noreturn]] void throwDeath();

    std::string name_;
    std::chrono::seconds patience_;
    std::unique_ptr<Process> process_;
    std::mutex turn_;
    std::atomic<bool> isAlive_ = true;
    std::string death_;
};

}  // namespace genscope
