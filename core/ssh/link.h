#pragma once

#include <condition_variable>
#include <deque>

#include "core/ssh/login.h"
#include "core/ssh/mirror.h"

namespace genscope::ssh {

/// One connection to a host's relay, which all that runs there shares. Any thread may call it. docs/architecture.md
/// lists its messages.
class Link {
public:
    /// What the relay sends to one number: a process's, or a request's.
    class Inbox {
    public:
        /// Whether `take` would not wait, within that time.
        bool isReady(std::chrono::milliseconds time);
        /// Nothing once no more can come.
        std::optional<Message> take();
        /// Of the process, once it has ended or the link is lost.
        std::optional<int> status();

        std::function<void(int stream, std::string_view bytes)> print;

    private:
        friend class Link;
        void put(Message message);
        void close(std::optional<int> status);

        std::mutex lock_;
        std::condition_variable changed_;
        std::deque<Message> messages_;
        bool isClosed_ = false;
        std::optional<int> status_;
    };

    Link(const Address& address, const Prompter& prompter, const Progress& progress);
    /// The relay then ends all that it has started.
    ~Link();
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;

    const Message& greeting() const { return login_.greeting(); }
    /// Why it was lost, in a sentence. Empty while it holds.
    std::string loss() const;
    /// The shortest lately, in seconds.
    double roundTrip() const { return roundTrip_; }

    bool send(const Message& message);
    /// Waits for the relay's own answer. Throws its refusal, or the loss of the link.
    Message ask(Message request, const Progress& progress = {});

    /// Each gives a new number. It is served until it is forgotten, or for as long as the inbox lives.
    int64_t open(const std::shared_ptr<Inbox>& inbox);
    int64_t mirrorAt(const Path& trace, bool keepsEarlier);
    void forgetMirror(int64_t number, const std::string& why);

private:
    void readAll();
    void route(Message message);
    void beat(const std::stop_token& stop);

    std::string host_;
    std::chrono::seconds patience_;
    Login login_;
    std::mutex sending_;
    mutable std::mutex lock_;
    int64_t numbers_ = 0;
    std::map<int64_t, std::weak_ptr<Inbox>> inboxes_;
    std::mutex mirroring_;
    std::map<int64_t, Mirror> mirrors_;
    std::string loss_;
    std::atomic<bool> isClosing_ = false;
    std::deque<double> roundTrips_;
    std::atomic<double> roundTrip_ = 0;
    std::jthread reader_;
    std::jthread beater_;
};

}  // namespace genscope::ssh
