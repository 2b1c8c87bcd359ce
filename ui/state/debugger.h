#pragma once

#include "core/session/comparison.h"
#include "core/session/starting.h"
#include "ui/state/command_queue.h"
#include "ui/state/document.h"
#include "ui/state/hosts.h"
#include "ui/state/input_list.h"
#include "ui/state/live_session.h"
#include "ui/state/rerun_watch.h"
#include "ui/state/stepper.h"

namespace genscope::ui {

/// A script that has not been run, and the Pythons that might run it.
struct OfferedScript {
    Path file;
    HostPointer host = thisMachine();
    std::vector<Path> pythons;
};

/// What is open, and the target that can add to it. Commands wait their turn, run on a worker, and change nothing if
/// they fail.
class Debugger : public QObject {
    Q_OBJECT

public:
    Debugger();
    ~Debugger() override;

    Document& document() { return document_; }
    InputList& inputs() { return inputs_; }
    Worker& worker() { return queue_.worker(); }
    Stepper& stepper() { return stepper_; }
    RerunWatch& rerunWatch() { return rerunWatch_; }

    Hosts& hosts() { return hosts_; }
    /// Whose paths those in the trace on view are.
    const HostPointer& host() const { return hosts_.current(); }

    /// The one behind the trace on view, if it has been started.
    std::shared_ptr<Target> target() const { return live_ ? live_->target() : nullptr; }
    bool isLive() const { return live_ != nullptr; }
    bool isRunning() const { return stepper_.isRunning(); }
    bool isIdle() const { return queue_.isIdle(); }
    /// Whether steps can be added: a redacted trace can only be looked at, and so can a recording once its Python is
    /// gone.
    bool canGoOn() const;
    bool canReset() const { return canGoOn() || script_ || isPythonModel_; }
    bool isOutsideEngine() const { return live_ && (target()->info().isProgram || !target()->info().python.empty()); }
    /// Whether the session is a script's, and whether that has ended. Branches can still be made then.
    bool isScript() const { return script_.has_value(); }
    bool hasScriptEnded() const { return script_ && (!live_ || live_->hasExited()); }
    const std::shared_ptr<Console>& console() const { return console_; }
    bool hasUnsavedSteps() const { return unsaved_ && (live_ || pathOnView() == ownCopy_); }
    void markSaved() { unsaved_ = false; }
    Place place() const;

    /// Does what dropping these on the window does. An empty name is the built-in model. With `isAgreed`, a
    /// comparison runs its scripts without asking.
    void open(const std::vector<std::string>& paths, bool isAgreed = false);
    /// The same for names on a host: a script and its arguments, a model, a trace to follow, or two to compare.
    /// Embedding files among them are this machine's.
    void openOn(const HostPointer& host, const std::vector<std::string>& names, bool isAgreed = false);
    void openModel(const std::string& name, const HostPointer& host = thisMachine());
    void offerScript(const Path& file);
    /// With options that last only until another model is opened.
    void openBorrowing(const std::string& name, const LoadOptions& load, const RunOptions& run);
    /// Runs it, so the user must have agreed.
    void debugScript(const Script& script);
    /// Opens a model whose own code the user has agreed to run.
    void openTrusting(const Path& folder, const HostPointer& host);
    /// Or a report's zip. It goes to the `sought` finding, or else to the first. The file is this machine's,
    /// and the run that it tells of was that host's.
    void openTrace(const Path& path, const std::optional<Finding>& sought = {},
                   const HostPointer& host = thisMachine());
    void addEmbeddings(const std::string& fileAndKey);
    void showBranch(int64_t branch);

    /// The one that the user has named, for scripts, other families and chat templates. If it is empty, one is found.
    std::string pythonOn(const Host& host) const { return host.isRemote() ? "" : python_; }
    /// Whether the user has agreed to run the code that comes with the model on view.
    bool trustsModel() const { return trusted_.contains(host()->nameOf(document_.trace()->model().path)); }
    void setPython(std::string python) { python_ = std::move(python); }

    /// Of another run with the one on view, for a report. Null if Compare shows none.
    const std::shared_ptr<const Explanation>& comparison() const { return comparison_; }
    void setComparison(std::shared_ptr<const Explanation> comparison) { comparison_ = std::move(comparison); }

    const LoadOptions& loadOptions() const { return load_; }
    const RunOptions& runOptions() const { return run_; }
    /// A change of placement, dtype or kind of cache starts over. Any other counts from the next step.
    void configure(const LoadOptions& load, const RunOptions& run);

    /// Adds what the user has pinned, noted or named to a step of the trace on view. A file that was opened is never
    /// changed: a copy among the sessions takes its place.
    void attach(int64_t step, Attached row, std::vector<int64_t> tokens = {});

    /// The tensors that the user follows from step to step. A script keeps them whole.
    const std::vector<std::string>& watched() const { return watched_; }
    void setWatched(const std::string& path, bool isWatched);

    /// Whether a script has been run without some of its checks.
    bool canCheckMore() const;
    void restartWithAllChecks();

    void cancel() { queue_.cancel(); }
    /// A new trace, with the first step's inputs ready to be fed again. A script is run again as it now is.
    void reset();

    /// Runs `command` on this thread once all that came before it is done.
    void enqueue(CommandQueue::Command command);
    /// The same, with the model loaded and the trace on view taken over by a live session.
    void whenLive(CommandQueue::Command command);
    /// The same for a command that is having its turn: this one follows it.
    void nextWhenLive(CommandQueue::Command command);
    /// For a command that is having its turn, with a live session.
    void withSession(const QString& what, std::function<Worker::Completion(LiveSession&, const Progress&)> job);
    /// Shows a step that the live session has made.
    void follow(Place place);

Q_SIGNALS:
    void changed();
    void failed(const QString& message);
    void announced(const QString& news);
    void opened(const QString& path);
    void embeddingsAdded(const QString& file);
    /// A script was dropped, or a checkpoint that needs its own code, or two things to compare. None has been run.
    void scriptOffered(const genscope::ui::OfferedScript& script);
    void trustNeeded(const QString& folder, const genscope::HostPointer& host);
    void comparisonOffered(const std::array<genscope::ComparedSide, 2>& sides, const genscope::HostPointer& host,
                           bool isAgreed);
    /// The same script or model has been started again, and this is the trace of its last run.
    void restarted(const QString& earlierTrace);
    /// Something else has been opened, and its steps have nothing to do with the last ones.
    void replaced();
    /// A file holds several tensors that would do.
    void keyNeeded(const QString& file, const QStringList& keys);

private:
    Path pathOnView() const { return document_.trace() != nullptr ? document_.trace()->path() : Path(); }
    void goLive();
    void start(const HostPointer& host, const std::string& name, const LoadOptions& load, const RunOptions& run,
               const std::shared_ptr<Target>& started, bool standIns = false);
    void waitForFirstStep();
    void replaceSession(std::shared_ptr<LiveSession> live, const HostPointer& host);
    bool showsModel(const ModelInfo& model) const;
    void queueFirstInputs(const TargetInfo& target);
    void meetFailure(const QString& message);

    Document document_;
    Hosts hosts_;
    InputList inputs_;
    Stepper stepper_{*this};
    RerunWatch rerunWatch_{*this};
    std::string python_;
    std::vector<std::string> watched_;
    Path ownCopy_;  // of an opened trace, with what the user has added
    std::shared_ptr<const Explanation> comparison_;
    std::set<std::string> trusted_;
    std::optional<Script> script_;
    std::shared_ptr<Console> console_;
    bool isPythonModel_ = false;
    LoadOptions load_;
    RunOptions run_;
    bool optionsAreBorrowed_ = false;  // from a trace or a lesson
    bool unsaved_ = false;
    std::shared_ptr<Target> lastTarget_;
    std::shared_ptr<LiveSession> live_;
    CommandQueue queue_;  // last, so that its job ends before anything that it uses
};

}  // namespace genscope::ui
