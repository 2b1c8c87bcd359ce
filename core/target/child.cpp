#include "core/target/child.h"

#include <csignal>
#include <cstring>
#include <thread>

#include <fmt/format.h>
#include <sys/wait.h>

#include "core/base/log.h"

namespace genscope {
namespace {

using Clock = std::chrono::steady_clock;

/// A child that takes longer than this to give up a question is killed.
constexpr std::chrono::seconds kPatience{30};
constexpr int kMillisecondsBetweenLooks = 40;

}  // namespace

void throwIfFailed(const Message& reply) {
    const Json& fields = reply.fields;
    const std::string kind = fields.at("is");
    if (kind == "cancelled") throw Cancelled();
    if (kind == "no_memory") throw std::bad_alloc();
    if (kind == "refusal") throw InputError(fields.at("subject").get<std::string>(), fields.at("cause"));
    if (kind == "unsupported") throw Unsupported(fields.at("subject").get<std::string>(), fields.at("cause"));
    if (kind == "untrusted") throw Untrusted(fields.at("subject").get<std::string>(), fields.at("cause"));
    if (kind == "error") throw std::runtime_error(fields.at("text").get<std::string>());
}

struct Child::Wait {
    const Progress& progress;
    bool isForLoad = false;
    double share = 0;
    std::optional<Clock::time_point> cancelled;
};

Child::Child(Host& host, const Launch& launch)
    : name_(launch.program.filename().string() + (host.isRemote() ? " on " + host.name() : "")),
      patience_(launch.patience),
      process_(host.start(launch)) {}

Child::~Child() {
    if (isAlive_) reap();
}

int Child::reap() {
    process_->hangUp();
    for (auto last = Clock::now() + patience_;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
        if (const auto status = process_->status()) return *status;
        if (Clock::now() < last) continue;
        process_->kill();
        last = Clock::time_point::max();
    }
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
        if (!process_->loss().empty()) death_ = process_->loss();
        isAlive_ = false;
    }
    throw std::runtime_error(death_);
}

std::optional<int> Child::finish(const Message& order, const Progress& progress) {
    process_->send(order);
    try {
        while (!process_->status()) {
            report(progress, 0, 1);
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } catch (const Cancelled&) {
        process_->kill();
        throw;
    }
    if (!process_->loss().empty()) throwDeath();
    const int status = reap();
    isAlive_ = false;
    return WIFEXITED(status) ? std::optional(WEXITSTATUS(status)) : std::nullopt;
}

Message Child::awaitReply(Wait& wait) {
    while (true) {
        if (process_->isReady(kMillisecondsBetweenLooks)) {
            std::optional<Message> message = process_->receive();
            if (!message) throwDeath();
            const Json& fields = message->fields;
            if (fields.at("is") == "log") {
                log::relay(fields.at("text").get<std::string>());
            } else if (fields.at("is") == "progress") {
                wait.share = fields.at("share");
            } else {
                return std::move(*message);
            }
        }
        try {
            if (wait.progress && !wait.cancelled) wait.progress(wait.share);
        } catch (const Cancelled&) {
            // One that is loading has nothing to lose, and may be deep in a library.
            if (wait.isForLoad) {
                process_->kill();
                reap();
                isAlive_ = false;
                throw;
            }
            wait.cancelled = Clock::now();
            process_->send({{{"do", "cancel"}}});
        }
        if (wait.cancelled && Clock::now() > *wait.cancelled + kPatience) process_->kill();
    }
}

Message Child::ask(const Message& question, const Progress& progress) {
    const std::scoped_lock lock(turn_);
    if (!isAlive_ || !process_->send(question)) throwDeath();
    Wait wait{progress, question.fields.at("do") == "load"};
    Message reply = awaitReply(wait);
    throwIfFailed(reply);
    return reply;
}

void Child::askInTurn(const Questions& questions, const Progress& progress) {
    std::unique_lock lock(turn_, std::defer_lock);
    Wait wait{progress};
    int64_t unanswered = 0;
    bool isWanted = true;
    std::exception_ptr failure;
    const auto sendMore = [&] {
        while (isWanted && !wait.cancelled && unanswered < (process_->roundTrip() ? questions.mostAtOnce() : 1)) {
            std::optional<Message> question = questions.next();
            if (!question) return;
            if (unanswered == 0) lock.lock();
            question->fields["follows"] = unanswered++ > 0;
            // If it has died, the answers that came before are still taken in.
            if (!isAlive_ || !process_->send(*question)) return;
        }
    };
    for (sendMore(); unanswered > 0; sendMore()) {
        if (!isAlive_) throwDeath();
        Message reply = awaitReply(wait);
        if (--unanswered == 0) lock.unlock();
        // The rest must be taken in even after a failure, or it would answer the next question.
        try {
            throwIfFailed(reply);
            if (reply.fields.at("is") != "dropped") isWanted = questions.answered(std::move(reply)) && isWanted;
        } catch (const std::exception&) {
            if (!failure) failure = std::current_exception();
            isWanted = false;
        }
    }
    if (failure) std::rethrow_exception(failure);
    if (wait.cancelled && isWanted) throw Cancelled();
}

}  // namespace genscope
