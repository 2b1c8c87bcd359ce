#include "core/ssh/link.h"

#include <csignal>
#include <cstdlib>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/target/child.h"

namespace genscope::ssh {
namespace {

double secondsNow() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// After so long a silence, either end takes the link for lost.
std::chrono::seconds patienceOfLink() {
    constexpr int64_t kUsual = 60;
    const char* given = std::getenv("GENSCOPE_SSH_TIMEOUT");
    return std::chrono::seconds(std::max<int64_t>(parseInteger(given != nullptr ? given : "").value_or(kUsual), 2));
}

}  // namespace

bool Link::Inbox::isReady(std::chrono::milliseconds time) {
    std::unique_lock lock(lock_);
    return changed_.wait_for(lock, time, [this] { return isClosed_ || !messages_.empty(); });
}

std::optional<Message> Link::Inbox::take() {
    std::unique_lock lock(lock_);
    changed_.wait(lock, [this] { return isClosed_ || !messages_.empty(); });
    if (messages_.empty()) return std::nullopt;
    Message first = std::move(messages_.front());
    messages_.pop_front();
    return first;
}

std::optional<int> Link::Inbox::status() {
    const std::scoped_lock lock(lock_);
    return status_;
}

void Link::Inbox::put(Message message) {
    const std::scoped_lock lock(lock_);
    messages_.push_back(std::move(message));
    changed_.notify_all();
}

void Link::Inbox::close(std::optional<int> status) {
    const std::scoped_lock lock(lock_);
    isClosed_ = true;
    if (!status_) status_ = status;
    changed_.notify_all();
}

Link::Link(const Address& address, const Prompter& prompter, const Progress& progress)
    : host_(address.host),
      patience_(patienceOfLink()),
      login_(address, prompter, patience_, progress),
      reader_([this] { readAll(); }),
      beater_([this](const std::stop_token& stop) { beat(stop); }) {}

Link::~Link() {
    constexpr std::chrono::seconds kMostToLeave{5};
    isClosing_ = true;
    // A link that has gone silent must not hold this up.
    const auto inbox = std::make_shared<Inbox>();
    open(inbox);
    const std::jthread leaver([this] {
        beater_ = {};
        send({{{"do", "leave"}}});
    });
    inbox->isReady(kMostToLeave);
    login_.channel().cut();
    reader_.join();
}

std::string Link::loss() const {
    const std::scoped_lock lock(lock_);
    return loss_;
}

bool Link::send(const Message& message) {
    const std::scoped_lock lock(sending_);
    if (login_.channel().send(message)) return true;
    login_.channel().cut();  // half a message may have gone
    return false;
}

Message Link::ask(Message request, const Progress& progress) {
    const auto inbox = std::make_shared<Inbox>();
    request.fields["ticket"] = open(inbox);
    send(request);
    while (!inbox->isReady(std::chrono::milliseconds(20))) report(progress, 0, 1);
    std::optional<Message> answer = inbox->take();
    if (!answer) throw LinkLost(loss());
    try {
        throwIfFailed(*answer);
    } catch (const InputError& error) {
        throw InputError(host_ + ":" + error.subject(), error.cause());
    }
    return std::move(*answer);
}

int64_t Link::open(const std::shared_ptr<Inbox>& inbox) {
    const std::scoped_lock lock(lock_);
    std::erase_if(inboxes_, [](const auto& each) { return each.second.expired(); });
    if (!loss_.empty()) inbox->close(SIGHUP);
    inboxes_[++numbers_] = inbox;
    return numbers_;
}

int64_t Link::mirrorAt(const Path& trace, bool keepsEarlier) {
    const std::scoped_lock lock(lock_, mirroring_);
    mirrors_.try_emplace(++numbers_, trace, keepsEarlier);
    return numbers_;
}

void Link::forgetMirror(int64_t number, const std::string& why) {
    send({{{"do", "forget"}, {"mirror", number}}});
    const std::scoped_lock lock(mirroring_);
    if (auto gone = mirrors_.extract(number)) gone.mapped().abandon(why);
}

void Link::beat(const std::stop_token& stop) {
    std::mutex unshared;
    std::condition_variable_any never;
    for (std::unique_lock lock(unshared); !stop.stop_requested() && send({{{"do", "ping"}, {"at", secondsNow()}}});)
        never.wait_for(lock, stop, std::chrono::milliseconds(500), [] { return false; });
}

void Link::route(Message message) {
    constexpr size_t kRoundTripsKept = 16;
    const Json& fields = message.fields;
    const std::string event = fields.value("event", "");
    if (event == "pong") {
        roundTrips_.push_back(secondsNow() - fields.at("at").get<double>());
        if (roundTrips_.size() > kRoundTripsKept) roundTrips_.pop_front();
        roundTrip_ = std::ranges::min(roundTrips_);
        return;
    }
    const int64_t number = fields.at("to");
    if (event == "rows") {
        const std::scoped_lock lock(mirroring_);
        if (mirrors_.contains(number)) mirrors_.at(number).apply(message);
        return;
    }
    std::unique_lock lock(lock_);
    const auto inbox = inboxes_.contains(number) ? inboxes_.at(number).lock() : nullptr;
    lock.unlock();
    if (!inbox) return;
    if (event == "printed") return inbox->print(fields.at("stream"), message.blobs.at(0));
    if (event == "hung_up") return inbox->close(std::nullopt);
    if (event == "ended") return inbox->close(fields.at("status").get<int>());
    inbox->put(std::move(message));
}

void Link::readAll() {
    std::string why;
    double heard = secondsNow();
    try {
        for (; auto message = login_.channel().receive(); heard = secondsNow()) route(std::move(*message));
    } catch (const std::exception& error) {
        why = error.what();
    }
    const bool wasSilent = secondsNow() - heard >= 0.9 * static_cast<double>(patience_.count());
    login_.channel().cut();
    const std::string said = login_.end(std::chrono::milliseconds(wasSilent ? 0 : 1000));
    if (why.empty()) why = wasSilent ? fmt::format("nothing came from it for {} seconds", patience_.count()) : said;
    {
        const std::scoped_lock lock(mirroring_);
        for (auto& entry : mirrors_)
            entry.second.abandon(fmt::format("the connection to its host was {} while it was being written",
                                             isClosing_ ? "closed" : "lost"));
    }
    const std::scoped_lock lock(lock_);
    loss_ = fmt::format("The connection to {} was lost{}{}.", host_, why.empty() ? "" : ": ", why);
    for (const auto& entry : inboxes_) {
        if (const auto inbox = entry.second.lock()) inbox->close(SIGHUP);
    }
}

}  // namespace genscope::ssh
