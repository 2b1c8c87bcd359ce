#pragma once

#include <QCoreApplication>
#include <atomic>

#include "core/session/chat_turns.h"
#include "core/session/debug_session.h"
#include "ui/state/input_list.h"
#include "ui/state/live_session.h"
#include "ui/state/worker.h"

namespace genscope::ui {

class Debugger;

/// Step, Run and their kin, with the fault and the breakpoints that are in force.
class Stepper {
    Q_DECLARE_TR_FUNCTIONS(Stepper)

public:
    explicit Stepper(Debugger& debugger) : debugger_(debugger) {}

    const std::string& fault() const { return fault_; }
    void setFault(const std::string& fault);
    /// Takes that of the branch which has come on view, so that its steps go on as they were.
    void adoptFaultOf(const TraceReader& trace);
    const Breakpoints& breakpoints() const { return breakpoints_; }
    void setBreakpoints(Breakpoints breakpoints);
    /// Whether the fault or the options have changed since the last step was run.
    void setNextStepDiffers(bool differs) { nextStepDiffers_ = differs; }

    /// At an earlier step, these two follow the trace, unless something has been changed: then they start a branch.
    void step() { advance(true, false, {}); }
    void run() { advance(false, false, {}); }
    /// Starts a branch after the selected step, even if nothing has been changed.
    void branchHere() { advance(true, true, {}); }
    /// Starts a branch whose first step is changed by hand.
    void stepEdited(const Edit& edit);
    /// Starts a branch on which the selected step chooses this token.
    void chooseInstead(int64_t token);
    void pause() { pausing_ = true; }

    bool isRunning() const { return running_; }
    void noteStop() { running_ = false; }

private:
    void advance(bool once, bool mustBranch, const std::vector<Edit>& edits);
    void startAdvance(Advance request, const InputList::Entries& fed);
    Worker::Completion runOnWorker(Advance request, const InputList::Entries& fed, LiveSession& live,
                                   const Progress& progress);

    Debugger& debugger_;
    ChatTurns chat_;
    std::string fault_;
    Breakpoints breakpoints_;
    bool nextStepDiffers_ = false;
    bool running_ = false;
    std::atomic<bool> pausing_ = false;
};

}  // namespace genscope::ui
