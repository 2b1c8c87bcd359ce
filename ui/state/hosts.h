#pragma once

#include <QTimer>
#include <future>

#include "core/ssh/remote_host.h"

namespace genscope::ui {

/// A question of ssh's, which a worker is waiting on.
struct PendingPrompt {
    QString host;
    ssh::Prompt prompt;
    std::shared_ptr<std::promise<std::optional<std::string>>> answer;  // nothing gives the login up
};

/// The machine of what is on view, and the way to others.
class Hosts : public QObject {
    Q_OBJECT

public:
    Hosts();

    const HostPointer& current() const { return current_; }
    /// Null if that is this machine.
    std::shared_ptr<ssh::RemoteHost> remote() const { return std::dynamic_pointer_cast<ssh::RemoteHost>(current_); }
    void moveTo(HostPointer host) { current_ = std::move(host); }
    /// Keeps one trace's copy up with its original, in the place of the last. Null keeps none.
    void follow(std::shared_ptr<void> subscription);
    bool isFollowing() const { return followed_ != nullptr; }
    /// The current one if it has that address, so that nobody logs in twice. It is not connected yet otherwise.
    std::shared_ptr<ssh::RemoteHost> at(const ssh::Address& address);

Q_SIGNALS:
    void prompted(const genscope::ui::PendingPrompt& pending);
    /// Again and again, for as long as the current one's connection stays lost.
    void lost(const QString& why);

private:
    HostPointer current_ = thisMachine();
    std::shared_ptr<void> followed_;
    QTimer watch_;
};

}  // namespace genscope::ui
