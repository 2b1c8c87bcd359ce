#pragma once

#include <chrono>
#include <map>

#include "core/base/progress.h"
#include "core/channel/channel.h"
#include "core/target/console.h"

namespace genscope {

/// How a child is started.
struct Launch {
    Path program;
    std::vector<std::string> arguments;
    bool printsToError = false;         // its standard output goes to standard error
    std::shared_ptr<Console> console;   // takes all three of its streams, and makes it the leader of a process group
    std::chrono::seconds patience{30};  // it is killed if it takes longer to end once its channel closes
    std::map<std::string, std::string> variables;  // that are added to its environment
    bool readsInput = false;                       // without a console, it may want this process's standard input
    Path folder;                                   // that it runs in, on this machine; empty for this process's
};

/// A running program and the channel to it, on this machine or on a host.
class Process {
public:
    virtual ~Process() = default;

    /// As `Channel` has them.
    virtual bool send(const Message& message) = 0;
    virtual bool isReady(int milliseconds) = 0;
    virtual std::optional<Message> receive() = 0;
    virtual void hangUp() = 0;

    virtual void kill() = 0;
    /// As `waitpid` gives it. Nothing while the program runs.
    virtual std::optional<int> status() = 0;
    /// Why it can no longer be reached, in a sentence. Empty unless the way to it has failed.
    virtual std::string loss() const { return ""; }

    /// In seconds. Nothing unless the way to it holds questions until their turn, so that they can be sent ahead.
    virtual std::optional<double> roundTrip() const { return std::nullopt; }
    /// The path that it must write a trace to, so that the trace appears at this one.
    virtual Path tracePath(const Path& here) { return here; }
    /// The path at which it can read that trace.
    virtual Path handOver(const Path& trace, const Progress& /*progress*/) { return trace; }
};

}  // namespace genscope
