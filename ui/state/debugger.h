#pragma once

#include <deque>

#include "ui/state/document.h"
#include "ui/state/input_list.h"
#include "ui/state/live_session.h"

namespace genscope::ui {

/// What the user can ask for. Commands wait their turn, run on a worker, and change nothing if they fail.
class Debugger : public QObject {
    Q_OBJECT

public:
    Debugger();
    ~Debugger() override;

    Document& document() { return document_; }
    InputList& inputs() { return inputs_; }
    Worker& worker() { return worker_; }

    /// The model behind the trace on view, if it is loaded.
    std::shared_ptr<const LoadedModel> model() const { return live_ ? live_->model() : nullptr; }
    bool isLive() const { return live_ != nullptr; }
    bool isRunning() const { return running_; }
    bool isIdle() const { return waiting_.empty() && !worker_.isBusy(); }
    /// Whether steps can be added: a recording and a redacted trace can only be looked at.
    bool canGoOn() const;
    bool hasUnsavedSteps() const { return live_ && unsaved_; }
    void markSaved() { unsaved_ = false; }
    void markUnsaved() { unsaved_ = true; }
    Place place() const;

    /// Does what dropping these on the window does. An empty name is the built-in model.
    void open(const std::vector<std::string>& paths);
    void openModel(const std::string& name);
    /// With options that last only until another model is opened.
    void openBorrowing(const std::string& name, const LoadOptions& load, const RunOptions& run);
    void openTrace(const Path& path);
    void addEmbeddings(const std::string& fileAndKey);
    void showBranch(int64_t branch);

    const LoadOptions& loadOptions() const { return load_; }
    const RunOptions& runOptions() const { return run_; }
    /// A change of placement, dtype or kind of cache starts over. Any other counts from the next step.
    void configure(const LoadOptions& load, const RunOptions& run);
    const std::string& fault() const { return fault_; }
    void setFault(const std::string& fault);
    const Breakpoints& breakpoints() const { return breakpoints_; }
    void setBreakpoints(Breakpoints breakpoints);

    /// At an earlier step, these two follow the trace, unless something has been changed: then they start a branch.
    void step() { advance(true, false, {}); }
    void run() { advance(false, false, {}); }
    /// Starts a branch after the selected step, even if nothing has been changed.
    void branchHere() { advance(true, true, {}); }
    /// Starts a branch whose first step is changed by hand.
    void stepEdited(const std::string& edit);
    /// Starts a branch on which the selected step chooses this token.
    void chooseInstead(int64_t token);
    void pause();
    void cancel();
    /// A new trace, with the first step's inputs ready to be fed again.
    void reset();

    /// Runs `command` on this thread once all that came before it is done.
    void inTurn(std::function<void()> command);
    /// The same, with the model loaded and the trace on view taken over by a live session.
    void whenLive(std::function<void()> command);
    /// For a command that is having its turn, with a live session.
    void withSession(const QString& what, std::function<Worker::Sequel(LiveSession&, const Progress&)> job);

Q_SIGNALS:
    void changed();
    void failed(const QString& message);
    void announced(const QString& news);
    void opened(const QString& path);
    void embeddingsAdded(const QString& file);
    /// A file holds several tensors that would do.
    void keyNeeded(const QString& file, const QStringList& keys);

private:
    void takeTurns();
    void goLive();
    void start(const std::string& name, const LoadOptions& load, const RunOptions& run,
               const std::shared_ptr<const LoadedModel>& loaded);
    void replaceSession(std::shared_ptr<LiveSession> live);
    void queueFirstInputs(const LoadedModel& model);
    void advance(bool once, bool mustBranch, const std::vector<std::string>& edits);
    void startAdvance(Advance request, const InputList::Blocks& fed);
    void follow(Place place);
    std::string branchLabel() const;

    Document document_;
    InputList inputs_;
    LoadOptions load_;
    RunOptions run_;
    std::string fault_;
    Breakpoints breakpoints_;
    bool nextStepDiffers_ = false;     // the fault or the options have changed since the last step was run
    bool optionsAreBorrowed_ = false;  // from a trace or a lesson
    bool running_ = false;
    bool unsaved_ = false;
    std::deque<std::function<void()>> waiting_;
    std::shared_ptr<const LoadedModel> lastModel_;
    std::shared_ptr<LiveSession> live_;
    std::atomic<bool> pausing_ = false;
    Worker worker_;  // last, so that its job ends before anything that it uses
};

}  // namespace genscope::ui
