#include <cstdio>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "app/cli/inputs.h"
#include "app/cli/output.h"
#include "app/cli/run.h"
#include "core/io/file_kind.h"
#include "core/io/outputs.h"
#include "core/report/contents.h"
#include "core/session/comparison.h"
#include "core/session/headless_debugger.h"
#include "core/session/tensors.h"
#include "core/target/answering.h"
#include "core/target/chat.h"
#include "core/trace/trace_file.h"

namespace genscope::cli {
namespace {

std::optional<int64_t> numberIn(const Exchange& asked, const char* name) {
    const Json given = asked.question.fields.value(name, Json());
    return given.is_null() ? std::nullopt : std::optional(given.get<int64_t>());
}

template <typename Record>
Json asJson(const Record& record) {
    return Json::parse(codec::encodeInline(record));
}

Json tokenAsJson(const TraceReader& trace, const StepRecord& step, int64_t id) {
    return {{"id", id}, {"text", orNull(trace.piece(step.model, id))}};
}

Json stepAsJson(const TraceReader& trace, const StepRecord& step) {
    const StepOutline* next = step.step + 1 < std::ssize(trace.steps()) ? &trace.steps()[step.step + 1] : nullptr;
    constexpr size_t kMostRows = 4;
    constexpr size_t kMostLikely = 5;
    Json rows = Json::array();
    for (size_t row = 0; row < std::min({step.rowRecords.size(), step.chosen.size(), kMostRows}); ++row) {
        const TopK& top = step.rowRecords[row].top;
        Json likeliest = Json::array();
        for (size_t rank = 0; rank < std::min(top.ids.size(), kMostLikely); ++rank) {
            likeliest.push_back(tokenAsJson(trace, step, top.ids[rank]));
            likeliest.back()["probability"] = std::round(1e4 * top.probabilities[rank]) / 1e4;
        }
        const int64_t chosen = chosenAt(step, next, static_cast<int64_t>(row));
        rows.push_back({{"positions", describePositions(step, static_cast<int64_t>(row))},
                        {"chosen", chosen == kNoToken ? Json() : tokenAsJson(trace, step, chosen)},
                        {"likeliest", likeliest}});
    }
    return {{"past", step.past},
            {"fed", describeFed(step)},
            {"failed", step.failed},
            {"source", step.source},
            {"rows", rows}};
}

/// What genscope/agent/session.py asks.
class SessionServer {
public:
    explicit SessionServer(const RunArguments& arguments) : arguments_(arguments) {}

    void handle(const Exchange& asked) {
        static const std::map<std::string, void (SessionServer::*)(const Exchange&)> handlers{
            {"open", &SessionServer::open},   {"move", &SessionServer::move},     {"go_to", &SessionServer::goTo},
            {"check", &SessionServer::check}, {"items", &SessionServer::items},   {"tensor", &SessionServer::tensor},
            {"read", &SessionServer::read},   {"views", &SessionServer::views},   {"save", &SessionServer::save},
            {"edits", &SessionServer::edits}, {"source", &SessionServer::source}, {"watch", &SessionServer::watch}};
        (this->*handlers.at(asked["do"]))(asked);
    }

private:
    HeadlessDebugger& debugger() { return debugger_.value(); }

    void open(const Exchange& asked) {
        const std::string& name = arguments_.load.model;
        const HostPointer& host = arguments_.host;
        const bool isTrace =
            std::ranges::count(arguments_.flags, "--only-trace") > 0 ||
            (host->isRemote() ? isNameOfTrace(name) : !name.empty() && kindOfFile(name) == FileKind::Trace);
        if (isTrace) {
            debugger_.emplace(host, name);
        } else if (namesScript(arguments_)) {
            const auto program = startProgram(scriptOf(arguments_), console_ = std::make_shared<Console>());
            console_->endInput();
            program->keep({}, true);
            debugger_.emplace(program, RunOptions(), std::vector<Segment>(), "", asked.progress);
        } else {
            if (!arguments_.fault.empty()) faultNamed(arguments_.fault);
            const StartedModel started = startModelOf(arguments_, nullptr);
            debugger_.emplace(started.target, started.options, readInputs(arguments_, started.target->info().model),
                              arguments_.fault, asked.progress);
        }
        tellPlace(asked);
    }

    void tellPlace(const Exchange& asked) {
        const Verdict verdict = debugger().verdict(asked.progress);
        const TraceReader& trace = debugger().trace();
        const int64_t step = debugger().place().step;
        const PieceOf pieceOf = [&](int64_t id) { return trace.piece(0, id); };
        Json& told = asked.answer.fields["state"] = verdictAsJson(verdict);
        told.update({{"model", trace.model().name + ": " + describeModel(trace.model())},
                     {"branch", trace.branch()},
                     {"step", step},
                     {"steps", trace.steps().size()},
                     {"news", debugger().news()},
                     {"is_running", debugger().isProgramRunning()},
                     {"this_step", step < 0 ? Json() : stepAsJson(trace, *trace.recordOrStandIn(step))},
                     {"rows", rowsAsJson(chosenByRow(trace.steps().upTo(step + 1)), pieceOf)},
                     {"printed", console_ ? console_->takeOutput() : ""}});
    }

    /// The inputs are the flags of `run`, and are read as they are.
    std::vector<Segment> inputsIn(const Exchange& asked) {
        RunArguments given{.python = arguments_.python, .trustsCode = arguments_.trustsCode, .host = arguments_.host};
        for (const Json& input : asked["inputs"])
            given.inputs.push_back({input.at(0), asked.question.bytesAt(input.at(1))});
        if (given.inputs.empty()) return {};
        const TraceReader& trace = debugger().trace();
        return readInputs(given, trace.model(),
                          isChat(given) ? historyOf(trace, debugger().place().step) : std::vector<Segment>());
    }

    void move(const Exchange& asked) {
        HeadlessDebugger::Move move{numberIn(asked, "count"),
                                    {.onFinding = asked["until_finding"], .text = asked["until_text"]}};
        for (const Json& text : asked["edits"]) move.edits.push_back(readEdit(text));
        const Place before = debugger().place();
        debugger().goTo(numberIn(asked, "branch"), numberIn(asked, "step"));
        const Place from = debugger().place();
        try {
            move.inputs = inputsIn(asked);
            debugger().move(std::move(move), asked.progress);
        } catch (const InputError&) {
            if (debugger().place() == from) debugger().goTo(before.branch, before.step);
            throw;
        }
        tellPlace(asked);
        if (debugger().place().branch == from.branch) return;
        const TraceReader left(debugger().trace().path(), from.branch);
        Explanation told = explainTraces(left, debugger().trace(), asked.progress);
        asked.answer.fields["state"]["compared"] = {
            {"with_branch", from.branch},
            {"diverged", told.cause || told.diff.isWhole() ? orNull(told.diverges()) : Json()},
            {"message", asked["inputs"].empty() ? headlineOf(told, "The branches agree")
                                                : "The branch was fed other input, so compare the two texts."},
            {"rows",
             rowsAsJson(chosenByRow(left.steps().upTo(std::min(debugger().place().step + 1, std::ssize(left.steps())))),
                        [&](int64_t id) { return left.piece(0, id); })}};
    }

    void goTo(const Exchange& asked) {
        debugger().goTo(numberIn(asked, "branch"), numberIn(asked, "step"));
        tellPlace(asked);
    }

    void check(const Exchange& asked) {
        asked.answer.fields["verdict"] = verdictAsJson(debugger().verdict(asked.progress));
    }

    /// The step that is asked about, on the branch that took it.
    Place placeIn(const Exchange& asked) {
        if (debugger().trace().steps().empty()) throw InputError("the session", "it has taken no step yet. Step first");
        const auto step = debugger().trace().record(numberIn(asked, "step").value_or(debugger().place().step));
        return {step->branch, step->step};
    }

    void items(const Exchange& asked) {
        const auto& target = debugger().target(asked.progress);
        asked.answer.fields["record"] = asJson(target->items(placeIn(asked), asked.progress));
    }

    void tensor(const Exchange& asked) {
        const auto& target = debugger().target(asked.progress);
        const OpenTensor& opened = tensor_.emplace(target, placeIn(asked), asked["path"], asked.progress);
        Json& told = asked.answer.fields["record"] = asJson(opened.item());
        if (asked["with_figures"]) told["figures"] = asJson(opened.figures(asked.progress));
    }

    void watch(const Exchange& asked) {
        watched_.push_back(asked["path"]);
        debugger().target(asked.progress)->keep(watched_, true);
    }

    /// Of the tensor that was opened last.
    void read(const Exchange& asked) {
        TensorWindow window;
        for (const Json& axis : asked["window"]) window.push_back({{axis.at(0), axis.at(1)}});
        asked.reply(tensor_.value().read(window, asked.progress));
    }

    void views(const Exchange& asked) {
        const Verdict verdict = debugger().verdict(asked.progress);
        const Contents contents(debugger().trace(), debugger().verdictOfBranch(), verdict, {}, "",
                                {placeIn(asked).step, numberIn(asked, "row"), numberIn(asked, "layer")});
        asked.answer.fields["step"] = contents.step;
        for (const Contents::View& view : contents.views)
            asked.answer.fields["views"][view.name] = {{"pictures", view.pictures}, {"why_empty", view.whyEmpty}};
    }

    void save(const Exchange& asked) {
        const Path target = asked.bytes("path");
        requireReplaceable(target, OutputKind::Trace, {{Path(arguments_.load.model)}}, false);
        const bool isCutShort = debugger().isProgramRunning();
        debugger().trace().exportTo(target, [&](Database& copy) {
            if (isCutShort) addLoss(copy, "it was saved before the script had run to its end");
        });
    }

    /// Null for a file of this machine, which the caller can read.
    void source(const Exchange& asked) {
        auto* remote = dynamic_cast<ssh::RemoteHost*>(&debugger().host());
        asked.answer.fields["text"] =
            remote != nullptr ? Json(remote->sourceOf(asked.bytes("path"), asked.progress)) : Json();
    }

    void edits(const Exchange& asked) {
        for (const Edit::Kind& kind : Edit::kinds()) {
            std::string form = kind.name;
            for (const Edit::Parameter& each : kind.parameters)
                form +=
                    *each.usual == 0 ? fmt::format(" {}=…", each.name) : fmt::format(" [{}={}]", each.name, each.usual);
            asked.answer.fields["edits"][form] = kind.help;
        }
    }

    const RunArguments& arguments_;
    std::shared_ptr<Console> console_;
    std::optional<HeadlessDebugger> debugger_;
    std::optional<OpenTensor> tensor_;
    std::vector<std::string> watched_;
};

}  // namespace

int serveSession(const RunArguments& arguments) {
    // It comes as standard input, which no child may inherit.
    const Channel channel(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, kChannelDescriptor + 1));
    if (std::freopen("/dev/null", "r", stdin) == nullptr) throw std::system_error(errno, std::generic_category());
    SessionServer server(arguments);
    answerAll(channel, [&](const Exchange& asked) { server.handle(asked); });
    return kClean;
}

}  // namespace genscope::cli
