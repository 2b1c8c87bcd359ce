#pragma once

#include "core/channel/channel.h"
#include "core/trace/trace_file.h"

namespace genscope::ssh {

/// The copies on this machine of one run's traces on a host, which grow as the relay sends their rows. The host names
/// only a rank or a part, a table and values, so it can write no other file, and no SQL.
class Mirror {
public:
    /// The traces of other ranks and processes go beside this one.
    /// With `keepsEarlier`, an older trace of the same name is replaced only by one that has called a model.
    Mirror(Path trace, bool keepsEarlier) : trace_(std::move(trace)), keepsEarlier_(keepsEarlier) {}

    /// Takes in a message that remote/mirror.py has made.
    void apply(const Message& news);
    /// Closes the traces that are still being written, each with this as the reason that it is incomplete.
    void abandon(const std::string& why);

private:
    Path trace_;
    bool keepsEarlier_;
    std::map<std::string, Path> earlier_;                     // where those have been moved to
    std::map<std::string, std::unique_ptr<TraceFile>> open_;  // by what their names add to the run's
};

}  // namespace genscope::ssh
