#include "ui/state/debugger.h"

#include "core/base/log.h"
#include "core/target/chat.h"
#include "core/target/engine.h"
#include "core/target/llama_cpp.h"
#include "core/target/resume.h"
#include "core/trace/copy.h"
#include "core/trace/describe.h"
#include "core/trace/writer_lock.h"
#include "ui/state/qt_strings.h"
#include "ui/state/session_store.h"

namespace genscope::ui {

Debugger::Debugger() {
    connect(&document_, &Document::failed, this, &Debugger::failed);
    connect(&document_, &Document::foundElsewhere, this, [this](const Finding& finding) {
        const Path path = pathOnView();
        if (!finding.trace.empty() && finding.trace != path.filename())
            return openTrace(path.parent_path() / finding.trace, finding, host());
        showBranch(finding.branch);
        enqueue([this, finding] { document_.seek(finding); });
    });
    connect(&queue_, &CommandQueue::failed, this, &Debugger::meetFailure);
    connect(&hosts_, &Hosts::lost, this, [this](const QString& why) {
        if (!isIdle() || (!live_ && !hosts_.isFollowing())) return;
        hosts_.follow(nullptr);
        meetFailure(why);
    });
    connect(&queue_, &CommandQueue::taken, this, &Debugger::changed);
    connect(&worker(), &Worker::cancelled, this,
            [this] { Q_EMIT announced(isRunning() ? tr("Paused.") : tr("Cancelled.")); });
    connect(&worker(), &Worker::ended, this, [this] { stepper_.noteStop(); });
}

Debugger::~Debugger() {
    stepper_.pause();
    // The session can only finish its file while no reader holds it.
    if (document_.trace() != nullptr) document_.trace()->disconnect();
}

bool Debugger::canCheckMore() const {
    return script_ && !isNativeProgram(script_->file) && (script_->verifies != true || script_->compiles);
}

bool Debugger::canGoOn() const {
    return live_ || (document_.trace() != nullptr && document_.trace()->session().holdsSequence);
}

Place Debugger::place() const {
    return {document_.trace() != nullptr ? document_.trace()->branch() : 0, document_.selection().step()};
}

void Debugger::meetFailure(const QString& message) {
    if (!live_ || live_->target()->isAlive()) {
        Q_EMIT failed(message);
        return;
    }
    live_.reset();
    document_.refresh();
    Q_EMIT changed();
    const QString next = canGoOn() ? tr("Step or Run starts it again, and continues from there.")
                         : script_ ? tr("Restart runs the script again.")
                                   : tr("Reset loads the model again.");
    Q_EMIT failed(tr("%1 The steps so far are kept. %2").arg(message, next));
}

void Debugger::follow(Place place) {
    unsaved_ = true;
    if (place.branch != document_.trace()->branch()) {
        document_.show(std::make_shared<TraceReader>(live_->path(), place.branch), place.step);
    } else {
        document_.refresh();
    }
}

void Debugger::enqueue(CommandQueue::Command command) {
    // A command opens the trace by its path, so that must lead to the run on view.
    rerunWatch_.look();
    queue_.add(std::move(command));
}

void Debugger::withSession(const QString& what, std::function<Worker::Completion(LiveSession&, const Progress&)> job) {
    worker().start(what,
                   [live = live_, job = std::move(job)](const Progress& progress) { return job(*live, progress); });
}

void Debugger::start(const HostPointer& host, const std::string& name, const LoadOptions& load, const RunOptions& run,
                     const std::shared_ptr<Target>& started, bool standIns) {
    const bool loaded = started && started->isAlive();
    const QString what =
        loaded ? tr("Starting over") : tr("Loading %1").arg(name.empty() ? tr("the built-in model") : shown(name));
    worker().start(
        what,
        [=, this, python = pythonOn(*host), trusted = trusted_,
         onView = pathOnView()](const Progress& progress) -> Worker::Completion {
            std::shared_ptr<Target> running = loaded ? started : nullptr;
            try {
                host->connect(progress);
                const bool isTrusted =
                    !trusted.empty() && !name.empty() && trusted.contains(host->nameOf(host->modelFolder(name)));
                if (!running) running = startModel({name, load, standIns, python, isTrusted, {}, host}, progress);
            } catch (const Untrusted&) {
                return [=, this, folder = host->modelFolder(name)] {
                    Q_EMIT trustNeeded(QFile::decodeName(folder.c_str()), host);
                };
            }
            const auto live = std::make_shared<LiveSession>(running, run);
            sessions::discardOldest(onView);
            const auto trace = std::make_shared<TraceReader>(live->path());
            return [=, this] {
                const TargetInfo& target = live->target()->info();
                const bool isAgain = showsModel(target.model);
                const Path earlier =
                    isAgain && document_.stepCount() > 0 && !optionsAreBorrowed_ ? pathOnView() : Path();
                queueFirstInputs(target);
                replaceSession(live, host);
                load_ = load;
                if (standIns) load_.devices = target.load.devices;
                run_ = run;
                document_.show(trace, -1);
                if (!isAgain || optionsAreBorrowed_) Q_EMIT replaced();
                if (!earlier.empty()) Q_EMIT restarted(QFile::decodeName(earlier.c_str()));
                if (!loaded) log::info("loaded " + target.model.name + ": " + describeModel(target.model));
                if (!loaded && isPythonModel_) {
                    Q_EMIT announced(
                        (host->isRemote()
                             ? tr("The model runs with transformers in %1.")
                             : tr("genscope's engine does not support this model, so it runs with transformers in %1."))
                            .arg(shown(host->nameOf(target.python))));
                }
                if (!loaded && !name.empty()) Q_EMIT opened(QString::fromStdString(target.model.path));
            };
        });
}

void Debugger::debugScript(const Script& script) {
    stepper_.pause();
    enqueue([this, script] {
        const QString what = tr("Starting %1").arg(shown(script.file.filename().string()));
        worker().start(
            what,
            [this, script, onView = pathOnView(), watched = watched_](const Progress& progress) -> Worker::Completion {
                script.host->connect(progress);
                const auto console = std::make_shared<Console>();
                const auto program = startProgram(script, console);
                program->keep(watched, script.keepsTensors);
                const auto live = std::make_shared<LiveSession>(program, RunOptions(), Path(), progress);
                sessions::discardOldest(onView);
                return [=, this, trace = std::make_shared<TraceReader>(live->path())] {
                    const bool isAgain = script_ && script_->file == script.file;
                    const Path earlier = isAgain && document_.stepCount() > 0 ? document_.trace()->path() : Path();
                    queue_.addNext([this] { waitForFirstStep(); });
                    replaceSession(live, script.host);
                    script_ = script;
                    console_ = console;
                    optionsAreBorrowed_ = true;
                    load_ = {};
                    run_ = isAgain ? run_ : RunOptions();
                    inputs_.reset({});
                    stepper_.setFault("");
                    if (!isAgain) stepper_.setBreakpoints({.onFinding = true});
                    document_.show(trace, -1);
                    Q_EMIT opened(QFile::decodeName(script.file.c_str()));
                    if (!isAgain) Q_EMIT replaced();
                    if (!earlier.empty()) Q_EMIT restarted(QFile::decodeName(earlier.c_str()));
                };
            });
    });
}

void Debugger::waitForFirstStep() {
    const QString what = tr("Running the script up to its first step");
    withSession(what, [this](LiveSession& live, const Progress& progress) -> Worker::Completion {
        const auto ending = live.waitForFirstStep(progress);
        const QString news = ending ? shown(*ending)
                                    : tr("The script is paused before its first step. Run (F5) continues until a rule "
                                         "fires, and Step (F10) runs one step.");
        return [this, news, trace = std::make_shared<TraceReader>(live.path())] {
            document_.show(trace, std::ssize(trace->steps()) - 1);
            Q_EMIT announced(news);
        };
    });
}

void Debugger::replaceSession(std::shared_ptr<LiveSession> live, const HostPointer& host) {
    if (hasUnsavedSteps()) Q_EMIT announced(tr("The last trace is kept under File ▸ Earlier Sessions."));
    unsaved_ = false;
    rerunWatch_.watch(nullptr);
    stepper_.setNextStepDiffers(false);
    script_.reset();
    console_.reset();
    // A Python cannot go on from a trace, so it ends with its session.
    const bool isPython = live && !live->target()->info().python.empty();
    isPythonModel_ = isPython && !live->target()->info().isProgram;
    // Nor is a host's GPU held for a session that has ended.
    const auto freed =
        live ? std::exchange(lastTarget_, isPython || host->isRemote() ? nullptr : live->target()) : nullptr;
    if (live || !host->isRemote()) hosts_.follow(nullptr);
    hosts_.moveTo(host);
    // Closing a trace waits for the disk, and freeing a model takes a while too.
    auto holder = std::make_shared<std::pair<std::shared_ptr<LiveSession>, std::shared_ptr<Target>>>(
        std::exchange(live_, std::move(live)), freed);
    if (!holder->first && !holder->second) return;
    queue_.addNext([this, holder] {
        worker().start(tr("Closing the last session"), [holder](const Progress&) {
            *holder = {};
            return Worker::Completion();
        });
    });
}

bool Debugger::showsModel(const ModelInfo& model) const {
    const TraceReader* old = document_.trace();
    return old != nullptr && !script_ && old->model().path == model.path && old->model().name == model.name;
}

void Debugger::queueFirstInputs(const TargetInfo& target) {
    const TraceReader* old = document_.trace();
    const bool isSameModel = showsModel(target.model);
    if (isSameModel && document_.stepCount() == 0) return;
    std::vector<Segment> segments = isSameModel && canReset() ? segmentsBefore(*old, 0) : std::vector<Segment>();
    if (!isSameModel && !inputs_.isSample()) {
        // Typed text suits any model, whether it has been fed or still waits.
        const bool wasTyped = live_ && !script_ && !optionsAreBorrowed_ && document_.stepCount() > 0;
        for (const Segment& segment : wasTyped ? segmentsBefore(*old, 0) : inputs_.segments()) {
            if (segment.kind == Segment::Kind::Text && segment.row == 0 && target.hasTokenizer)
                segments.push_back(segment);
        }
        std::erase_if(segments, [](const Segment& each) { return each.role == role::kTemplate; });
    }
    for (Segment& segment : segments) {
        if (segment.kind == Segment::Kind::Text) segment.ids.clear();
    }
    const Segment sample = samplePrompt(target);
    if (segments.empty()) segments = {sample};
    inputs_.reset(segments, segments == std::vector{sample});
}

void Debugger::whenLive(CommandQueue::Command command) {
    enqueue([this, command = std::move(command)] {
        if (document_.trace() != nullptr) nextWhenLive(command);
    });
}

void Debugger::nextWhenLive(CommandQueue::Command command) {
    queue_.addNext(std::move(command));
    goLive();
}

void Debugger::goLive() {
    if (live_) return;
    const TraceReader& source = *document_.trace();
    requireRepeatable(source);
    const auto last = host()->isRemote() ? nullptr : lastTarget_;
    worker().start(tr("Loading %1").arg(shown(source.model().name)),
                   [this, last, traced = source.model(), there = host(), path = source.path(), at = place(),
                    load = load_, run = run_](const Progress& progress) -> Worker::Completion {
                       there->connect(progress);
                       const std::string name = modelToResume(*there, traced, last ? &last->info().model : nullptr);
                       const bool isReady =
                           last && last->isAlive() && last->info().model.path == name && last->info().load == load;
                       if (!isReady) findEngine(*there);
                       const auto started = startToResume(there, path, name, load, isReady ? last : nullptr, progress);
                       const auto live = std::make_shared<LiveSession>(started, run, path, progress);
                       sessions::discardOldest(path);
                       return [=, this, trace = std::make_shared<TraceReader>(live->path(), at.branch)] {
                           if (!there->isRemote()) lastTarget_ = started;
                           live_ = live;
                           rerunWatch_.watch(nullptr);
                           document_.show(trace, at.step);
                       };
                   });
}

void Debugger::showBranch(int64_t branch) {
    stepper_.pause();
    enqueue([this, branch] {
        worker().start(tr("Opening the branch"),
                       [this, branch, path = document_.trace()->path()](const Progress&) -> Worker::Completion {
                           return [this, trace = std::make_shared<TraceReader>(path, branch)] {
                               stepper_.adoptFaultOf(*trace);
                               const bool wasAtEnd = place().step == document_.stepCount() - 1;
                               document_.show(trace, wasAtEnd ? std::ssize(trace->steps()) : place().step, !isLive());
                           };
                       });
    });
}

void Debugger::configure(const LoadOptions& load, const RunOptions& run) {
    stepper_.pause();
    enqueue([=, this] {
        if (script_ && load != load_)
            throw InputError(script_->file.filename(), "a script chooses its model's devices and dtype itself");
        if (script_ || (load == load_ && run.cache == run_.cache)) {
            if (run != run_) stepper_.setNextStepDiffers(true);
            run_ = run;
        } else if (document_.trace() != nullptr) {
            start(host(), document_.trace()->model().path, load, run, load == load_ ? target() : nullptr);
        }
    });
}

void Debugger::attach(int64_t step, Attached row, std::vector<int64_t> tokens) {
    stepper_.pause();
    enqueue([=, this, row = std::make_shared<const Attached>(std::move(row)), tokens = std::move(tokens)] {
        const TraceReader& trace = *document_.trace();
        const Place own{trace.steps().at(step).branch, step};
        if (!live_ && lastWriterOf(trace.path()).isRunning)
            throw InputError(trace.path().filename(), "it is still being written. Add this when its program has ended");
        const Path path = live_ || trace.path() == ownCopy_ ? trace.path() : sessions::newTracePath(trace.model().name);
        worker().start(
            tr("Saving"),
            [=, this, live = live_, source = trace.path(), at = place()](const Progress&) -> Worker::Completion {
                const auto insert = [&](Database& copy) { row->insertInto(copy, own.branch, own.step); };
                live ? live->target()->attach(own, *row, tokens) : TraceReader(source).exportTo(path, insert);
                return [=, this, again = std::make_shared<TraceReader>(path, at.branch)] {
                    unsaved_ = true;
                    if (!live_) {
                        ownCopy_ = path;
                        rerunWatch_.watch(nullptr);
                    }
                    document_.show(again, at.step, !live_);
                    if (path != source)
                        Q_EMIT announced(tr("The file is unchanged, and this is a copy of it. Export saves the copy."));
                };
            });
    });
}

void Debugger::setWatched(const std::string& path, bool isWatched) {
    std::erase(watched_, path);
    if (isWatched) watched_.push_back(path);
    enqueue([this] {
        if (!script_ || !live_) return;
        withSession(tr("Watching"),
                    [paths = watched_, all = script_->keepsTensors](LiveSession& live, const Progress&) {
                        live.target()->keep(paths, all);
                        return Worker::Completion();
                    });
    });
}

void Debugger::restartWithAllChecks() {
    if (!script_) return;
    script_->verifies = true;
    script_->compiles = false;
    reset();
}

void Debugger::reset() {
    cancel();
    enqueue([this] {
        if (script_) return debugScript(*script_);
        if (canReset()) start(host(), document_.trace()->model().path, load_, run_, target(), !live_);
    });
}

}  // namespace genscope::ui
