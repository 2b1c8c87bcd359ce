#include "core/ssh/remote_process.h"

#include <fstream>

#include <poll.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/trace/reader.h"

namespace genscope::ssh {
namespace {

class RemoteProcess final : public Process {
public:
    RemoteProcess(std::shared_ptr<Link> link, const Launch& launch) : link_(std::move(link)) {
        inbox_->print = [console = launch.console, toError = launch.printsToError](int stream, std::string_view bytes) {
            writeTo(console ? console->output() : toError || stream != STDOUT_FILENO ? STDERR_FILENO : stream, bytes);
        };
        number_ = link_->open(inbox_);
        Message request{{{"do", "start"}, {"process", number_}, {"variables", launch.variables}}};
        request.fields["words"].push_back(request.put(launch.program));
        for (const std::string& word : launch.arguments) request.fields["words"].push_back(request.put(word));
        const Message answer = link_->ask(std::move(request));
        folder_ = answer.bytesAt(answer.fields.at("folder"));
        if (!launch.console && !launch.readsInput) return;
        typist_ = std::jthread([this, console = launch.console](const std::stop_token& stop) {
            passInput(console ? console->input() : STDIN_FILENO, stop);
        });
    }

    bool send(const Message& message) override {
        Message addressed = message;
        addressed.fields["to"] = number_;
        link_->send(addressed);
        return true;  // `receive` tells of a loss, once its cause is known
    }
    bool isReady(int milliseconds) override { return inbox_->isReady(std::chrono::milliseconds(milliseconds)); }
    std::optional<Message> receive() override { return inbox_->take(); }
    void hangUp() override { link_->send({{{"do", "hang_up"}, {"process", number_}}}); }
    void kill() override { link_->send({{{"do", "kill"}, {"process", number_}}}); }
    std::optional<int> status() override { return inbox_->status(); }
    std::string loss() const override { return link_->loss(); }
    std::optional<double> roundTrip() const override { return link_->roundTrip(); }

    Path tracePath(const Path& here) override {
        const int64_t mirror = link_->mirrorAt(here, true);
        Path there = folder_ / std::to_string(mirror) / here.filename();
        Message order{{{"do", "mirror"}, {"process", number_}, {"mirror", mirror}}};
        order.fields["path"] = order.put(there);
        link_->send(order);
        return there;
    }

    Path handOver(const Path& trace, const Progress& progress) override {
        constexpr size_t kPartBytes = size_t{1} << 22;
        const ScratchFolder scratch;
        const Path whole = scratch.path() / "earlier.gstrace";
        TraceReader(trace).exportTo(whole);
        Path there = folder_ / whole.filename();
        std::ifstream file(whole, std::ios::binary);
        for (int64_t offset = 0; file; offset += file.gcount()) {
            std::string part(kPartBytes, '\0');
            part.resize(file.read(part.data(), std::ssize(part)).gcount());
            Message request{{{"do", "write"}, {"offset", offset}}};
            request.fields.update({{"path", request.put(there)}, {"bytes", request.put(std::move(part))}});
            link_->ask(std::move(request), progress);
        }
        return there;
    }

private:
    /// One piece at a time, so that nothing piles up before a program that does not read.
    void passInput(int descriptor, const std::stop_token& stop) try {
        constexpr int kMillisecondsBetweenLooks = 20;
        const Progress untilStopped = [&](double) {
            if (stop.stop_requested()) throw Cancelled();
        };
        for (ssize_t count = 1; count > 0 && !stop.stop_requested();) {
            pollfd waiting{descriptor, POLLIN, 0};
            // A job in the background would be stopped for reading its terminal.
            const bool isInBackground = isatty(descriptor) != 0 && tcgetpgrp(descriptor) != getpgrp();
            if (poll(&waiting, isInBackground ? 0 : 1, kMillisecondsBetweenLooks) <= 0) continue;
            std::string typed(size_t{1} << 16, '\0');
            count = ::read(descriptor, typed.data(), typed.size());
            typed.resize(std::max<ssize_t>(count, 0));
            link_->ask({{{"do", "type"}, {"process", number_}}, {std::move(typed)}}, untilStopped);
        }
    } catch (const std::exception& error) {
        log::debug(error.what());  // the program has ended, or cannot be reached
    }

    std::shared_ptr<Link> link_;
    std::shared_ptr<Link::Inbox> inbox_ = std::make_shared<Link::Inbox>();
    int64_t number_ = 0;
    Path folder_;  // there, for its files
    std::jthread typist_;
};

}  // namespace

std::unique_ptr<Process> startThere(const std::shared_ptr<Link>& link, const Launch& launch) {
    return std::make_unique<RemoteProcess>(link, launch);
}

}  // namespace genscope::ssh
