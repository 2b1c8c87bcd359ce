#include "ui/state/hosts.h"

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
    return std::make_shared<ssh::RemoteHost>(address, ask);
}

}  // namespace genscope::ui
