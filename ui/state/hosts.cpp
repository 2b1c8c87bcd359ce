#include "ui/state/hosts.h"

#include <QThreadPool>

#include "ui/state/qt_strings.h"

namespace genscope::ui {

Hosts::Hosts() {
    constexpr int kMillisecondsBetweenLooks = 300;
    connect(&watch_, &QTimer::timeout, this, [this] {
        const std::string why = remote() ? remote()->loss() : "";
        if (!why.empty()) Q_EMIT lost(shown(why));
    });
    watch_.setInterval(kMillisecondsBetweenLooks);
}

std::shared_ptr<ssh::RemoteHost> Hosts::at(const ssh::Address& address) {
    if (remote() && remote()->address() == address) return remote();
    watch_.start();
    const auto ask = [this, name = shown(address.host)](const ssh::Prompt& prompt, const Progress& progress) {
        const PendingPrompt pending{name, prompt, std::make_shared<std::promise<std::optional<std::string>>>()};
        auto answer = pending.answer->get_future();
        QMetaObject::invokeMethod(this, [this, pending] { Q_EMIT prompted(pending); }, Qt::QueuedConnection);
        while (answer.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) report(progress, 0, 1);
        if (auto given = answer.get()) return *given;
        throw Cancelled();
    };
    // Logging out waits for the network, and the window's thread may be the last to hold it.
    return {new ssh::RemoteHost(address, ask),
            [](ssh::RemoteHost* host) { QThreadPool::globalInstance()->start([host] { delete host; }); }};
}

void Hosts::follow(std::shared_ptr<void> subscription) {
    const auto last = std::make_shared<std::shared_ptr<void>>(std::exchange(followed_, std::move(subscription)));
    if (*last) QThreadPool::globalInstance()->start([last] { last->reset(); });
}

}  // namespace genscope::ui
