#pragma once

#include <sys/types.h>

#include "core/target/process.h"

namespace genscope {

/// A child of this process.
class LocalProcess final : public Process {
public:
    /// With `StandardStreams` it has no terminal, and the console takes only its standard error.
    enum class ChannelAt : std::uint8_t { OwnDescriptor, StandardStreams };

    explicit LocalProcess(const Launch& launch, ChannelAt place = ChannelAt::OwnDescriptor);

    const Channel& channel() const { return *channel_; }

    bool send(const Message& message) override { return channel_->send(message); }
    bool isReady(int milliseconds) override { return channel_->isReady(milliseconds); }
    std::optional<Message> receive() override { return channel_->receive(); }
    void hangUp() override { channel_->close(); }
    void kill() override;
    std::optional<int> status() override;

private:
    bool leadsGroup_;
    pid_t process_ = 0;
    std::optional<Channel> channel_;
    std::optional<int> status_;
};

}  // namespace genscope
