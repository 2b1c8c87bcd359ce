#include "core/base/strings.h"
#include "core/io/embeddings.h"
#include "core/io/file_kind.h"
#include "core/session/members.h"
#include "core/session/opening.h"
#include "core/target/python.h"
#include "core/target/resume.h"
#include "core/trace/describe.h"
#include "ui/state/debugger.h"
#include "ui/state/qt_strings.h"

/// What the debugger does with the files and names that it is given.
namespace genscope::ui {

void Debugger::open(const std::vector<std::string>& paths, bool isAgreed) {
    if (const auto sides = pairAmong(paths, python_)) {
        Q_EMIT comparisonOffered(*sides, thisMachine(), isAgreed);
        return;
    }
    // Embeddings need their model. Several files of one model are that model once.
    std::optional<std::string> model;
    std::optional<std::string> trace;
    std::vector<std::string> embeddings;
    for (const std::string& path : paths) {
        if (genscope::isScript(path)) {
            offerScript(path);
            break;
        }
        const FileKind kind = path.empty() ? FileKind::Model : kindOfFile(path);
        if (kind == FileKind::Embeddings) embeddings.push_back(path);
        if (kind != FileKind::Embeddings) (kind == FileKind::Model ? model : trace) = path;
    }
    if (model) openModel(*model);
    if (trace) openTrace(*trace);
    if (!model && !trace && document_.trace() == nullptr && isIdle()) openModel("");
    for (const std::string& file : embeddings) addEmbeddings(file);
}

void Debugger::openOn(const HostPointer& host, const std::vector<std::string>& names, bool isAgreed) {
    std::vector<std::string> there;
    std::vector<std::string> embeddings;
    for (const std::string& name : names) {
        const bool isFed = !there.empty() && isPresent(EmbeddingSource::parse(name).file) &&
                           !genscope::isScript(name) && kindOfFile(name) == FileKind::Embeddings;
        (isFed ? embeddings : there).push_back(name);
    }
    const auto job = [=, this](const Progress& progress) -> Worker::Completion {
        host->connect(progress);
        if (there.size() > 2) throw InputError(host->name(), "name one thing there to open, or two to compare");
        if (there.size() == 2) {
            return [=, this, sides = pairOn(*host, {there[0], there[1]}, progress)] {
                // Not from within the command, which would hold up all others while the question is open.
                QTimer::singleShot(0, this, [=, this] { Q_EMIT comparisonOffered(sides, host, isAgreed); });
            };
        }
        const std::string name = there.empty() ? "" : there.front();
        if (genscope::isScript(name)) {
            const Path file = host->find(name).path;
            return [=, this, pythons = likelyPythons(*host, file.parent_path())] {
                Q_EMIT scriptOffered({file, host, pythons});
            };
        }
        if (isNameOfTrace(name)) {
            return [=, this, followed = fetchTrace(*host, name, progress)] {
                hosts_.follow(followed.subscription);
                openTrace(followed.copy, {}, host);
            };
        }
        return [=, this] {
            openModel(name, host);
            for (const std::string& file : embeddings) addEmbeddings(file);
        };
    };
    stepper_.pause();
    enqueue([=, this] { worker().start(tr("Connecting to %1").arg(shown(host->name())), job); });
}

void Debugger::offerScript(const Path& file) {
    const Path whole = std::filesystem::absolute(file);
    Q_EMIT scriptOffered({whole, thisMachine(), likelyPythons(*thisMachine(), whole.parent_path())});
}

void Debugger::openModel(const std::string& name, const HostPointer& host) {
    stepper_.pause();
    enqueue([this, name, host] {
        // One machine's devices are not another's.
        const bool afresh = optionsAreBorrowed_ || host != hosts_.current();
        start(host, name, afresh ? LoadOptions() : load_, afresh ? RunOptions() : run_, nullptr);
        queue_.addNext([this] { optionsAreBorrowed_ = false; });
    });
}

void Debugger::openTrusting(const Path& folder, const HostPointer& host) {
    trusted_.insert(host->nameOf(folder));
    openModel(folder, host);
}

void Debugger::openBorrowing(const std::string& name, const LoadOptions& load, const RunOptions& run) {
    stepper_.pause();
    enqueue([=, this] {
        optionsAreBorrowed_ = true;
        stepper_.setFault("");
        start(thisMachine(), name, load, run, nullptr);
    });
}

void Debugger::openTrace(const Path& path, const std::optional<Finding>& sought, const HostPointer& host) {
    stepper_.pause();
    enqueue([=, this] {
        worker().start(tr("Opening %1").arg(shown(path.filename().string())),
                       [=, this](const Progress&) -> Worker::Completion {
                           const auto file = std::make_shared<HeldTrace>(std::filesystem::absolute(traceFileOf(path)));
                           const auto trace =
                               genscope::openTrace(file->path(), sought ? std::optional(sought->branch) : std::nullopt);
                           const int64_t last = std::ssize(trace->steps()) - 1;
                           const RunOptions run = optionsAt(*trace, last);
                           Ranks ranks = Members({trace}).groupOf(*trace);
                           std::erase(ranks, trace);
                           return [=, this] {
                               replaceSession(nullptr, host);
                               rerunWatch_.watch(file);
                               inputs_.reset({});
                               stepper_.setFault("");
                               optionsAreBorrowed_ = true;
                               if (trace->session().holdsSequence) {
                                   load_ = trace->session().load;
                                   run_ = run;
                               }
                               document_.show(trace, trace->session().focus.value_or(ReportFocus{0, last}).step, true);
                               if (sought || !trace->session().focus)
                                   document_.seek(sought.value_or(Finding()));
                               else
                                   document_.seek({.step = trace->session().focus->step}, true);
                               document_.setOtherRanks(ranks);
                               Q_EMIT replaced();
                               Q_EMIT opened(QString::fromStdString(std::filesystem::absolute(path).string()));
                           };
                       });
    });
}

void Debugger::addEmbeddings(const std::string& fileAndKey) {
    stepper_.pause();
    enqueue([this, fileAndKey] {
        if (document_.trace() == nullptr) throw InputError(fileAndKey, "embeddings need a model; open one first");
        if (!live_) requireRepeatable(*document_.trace());
        worker().start(
            tr("Reading %1").arg(shown(fileAndKey)),
            [this, fileAndKey, width = document_.trace()->model().width](const Progress&) -> Worker::Completion {
                const EmbeddingSource source = EmbeddingSource::parse(fileAndKey);
                try {
                    return [this, source, segment = readEmbeddings(source, width)]() mutable {
                        segment.row = std::max(
                            document_.moment().row,
                            inputs_.entries().empty() || document_.stepCount() > 0 ? 0 : inputs_.entries().back()->row);
                        Q_EMIT announced(
                            tr("The next step will feed %1 from %2.")
                                .arg(shown(countOf(lengthOf(segment), "embedding row")), shown(segment.source)));
                        inputs_.add(std::move(segment));
                        Q_EMIT embeddingsAdded(QString::fromStdString(source.file.string()));
                    };
                } catch (const AmbiguousEmbeddings& error) {
                    QStringList keys;
                    for (const std::string& key : error.keys) keys << QString::fromStdString(key);
                    return
                        [this, source, keys] { Q_EMIT keyNeeded(QString::fromStdString(source.file.string()), keys); };
                }
            });
    });
}

}  // namespace genscope::ui
