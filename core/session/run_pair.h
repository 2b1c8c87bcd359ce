#pragma once

#include "core/session/command.h"
#include "core/session/comparison.h"

namespace genscope {

/// The two traces of a comparison, and the means to record either again.
class RunPair {
public:
    using Foci = std::array<OperationSlice, 2>;

    /// Opens each trace, and runs each program or checkpoint. `scratch` is made if that needs one.
    RunPair(const ComparisonRequest& request, std::shared_ptr<ScratchFolder>& scratch, const Progress& progress);

    const TraceReader& operator[](size_t side) const { return *traces_.at(side); }
    bool isRun(size_t side) const { return commands_.at(side).has_value(); }
    bool areBothPrograms() const;
    const CommandRun& runOf(size_t side) const { return runs_.at(side); }
    Explainer explainer() const { return {*traces_[0], *traces_[1], areBothPrograms(), *progress_}; }
    /// On what could not be done.
    const std::vector<std::string>& notes() const { return notes_; }

    /// Runs a side whose layers were hidden by torch.compile again without it. False if there is none.
    bool rerunEagerly();
    /// The same two in float32, which record the operations at `guess` as they go. Nothing if they are in float32
    /// already, or cannot be run in it.
    std::optional<RunPair> widened(const std::optional<Foci>& guess);
    /// Gives it the operations that it wants, from another run of each unless those at hand show the same error.
    void descend(Explainer& explainer);

private:
    void say(const std::string& what) const;
    std::array<size_t, 2> order() const;
    void open(size_t side, CommandOptions options);
    std::pair<std::shared_ptr<TraceReader>, CommandRun> record(size_t side, CommandOptions options,
                                                               const std::string& name);
    bool fitsInFloat32(size_t side) const;
    std::optional<Foci> operationsAtHand(const Explainer& explainer, const Foci& wanted) const;
    std::optional<OperationSlice> operationsOf(size_t side, const OperationSlice& focus);

    const ComparisonRequest* request_;
    std::shared_ptr<ScratchFolder>* scratch_;
    const Progress* progress_;
    bool widens_ = false;
    std::array<std::optional<Command>, 2> commands_;
    std::array<CommandRun, 2> runs_{CommandRun{0}, CommandRun{0}};
    std::array<std::shared_ptr<TraceReader>, 2> traces_;
    std::vector<std::string> notes_;
};

/// "first" or "second"
const char* ordinalOf(size_t side);

}  // namespace genscope
