#pragma once

#include "core/target/channel.h"
#include "core/trace/trace_file.h"

namespace genscope::ssh {

/// The copies on this machine of one run's traces on a host, which grow as the relay sends their rows. The host names
/// only a rank or a part, a table and values, so it can write no other file, and no SQL.
class Mirror {
public:
    /// The traces of other ranks and processes go beside this one.
    explicit Mirror(Path trace) : trace_(std::move(trace)) {}

    /// Takes in a message that remote/mirror.py has made.
    void apply(const Message& news);
    /// Closes the traces that are still being written, each with this as the reason that it is incomplete.
    void abandon(const std::string& why);

private:
    Path trace_;
    std::map<std::string, std::unique_ptr<TraceFile>> open_;  // by what their names add to the run's
};

}  // namespace genscope::ssh
