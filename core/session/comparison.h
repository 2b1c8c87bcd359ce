#pragma once

#include "core/base/scratch.h"
#include "core/compare/explanation.h"
#include "core/target/host.h"

/// Compares any two of a trace, a checkpoint and a program, for the command line and the window alike.
namespace genscope {

struct ComparedSide {
    enum class Kind : std::uint8_t { Trace, Checkpoint, Command };

    Kind kind = Kind::Trace;
    std::string text;
    std::optional<int64_t> branch;
    std::optional<int64_t> request;

    bool operator==(const ComparedSide&) const = default;
};

/// A trace or a checkpoint by what lies at that path, or else a command if it `mayBeCommand`.
ComparedSide sideNamed(const std::string& text, bool mayBeCommand = false);

/// The same for a name on a host, where a trace is known by its ending.
ComparedSide sideNamedOn(Host& host, const std::string& text, bool mayBeCommand);

/// Nothing unless these are two runs or two models. A model and a trace are not, since a trace goes on with its model.
/// A script gets that Python, or one that is found when it is run.
std::optional<std::array<ComparedSide, 2>> pairAmong(const std::vector<std::string>& paths, const std::string& python);

/// The same for two names on a host, which are always compared. A trace is fetched.
std::array<ComparedSide, 2> pairOn(Host& host, const std::array<std::string, 2>& names, const Progress& progress);

struct ComparisonRequest {
    std::array<ComparedSide, 2> sides;  // the one that works comes first
    /// What two checkpoints are fed. Without it, that is a built-in text and a chat turn.
    std::function<std::vector<Segment>(const ModelInfo&)> inputs;
    std::string python;
    bool trustsCode = false;
    bool onlyFiles = false;                       // of two checkpoints, which are then not run
    std::function<void(const std::string&)> say;  // is told what is about to be done
    HostPointer host = thisMachine();             // of the checkpoints and the commands. A trace is this machine's
};

struct Compared {
    Explanation explanation;
    std::array<Path, 2> traces;              // empty for a side that was not run
    std::shared_ptr<ScratchFolder> scratch;  // that holds those which the comparison made
};

/// Runs each command as it is, then in float32 if it uses less, and again if the operations of one part are needed.
Compared compareSides(const ComparisonRequest& request, const Progress& progress = {});

/// All that needs no second run.
Explanation explainTraces(const TraceReader& a, const TraceReader& b, const Progress& progress = {});

}  // namespace genscope
