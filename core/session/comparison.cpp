#include "core/session/comparison.h"

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/base/shell.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/compare/prompts.h"
#include "core/io/file_kind.h"
#include "core/io/model_folder.h"
#include "core/session/checkpoint_comparison.h"
#include "core/session/fed_checkpoint.h"
#include "core/session/opening.h"
#include "core/session/starting.h"

namespace genscope {
namespace {

using SideKind = ComparedSide::Kind;

constexpr std::array kOrdinals{"first", "second"};

void addFindingsOf(Explainer& explainer, const TraceReader& a, const TraceReader& b, const Progress& progress) {
    if (explainer.explanation().cause && !a.onlyRequest() && !b.onlyRequest())
        explainer.addFindings(checkTrace(a, {}, progress), checkTrace(b, {}, progress));
}

/// The part of what a program printed that is most like `text`: the lines that hold a third of it or more.
std::string printedFormOf(const std::string& text, std::string_view printed) {
    const size_t length = std::max<size_t>(text.size() / 3, 6);
    for (size_t begin = 0; begin + length <= text.size(); ++begin) {
        const size_t at = printed.find(std::string_view(text).substr(begin, length));
        if (at == std::string_view::npos) continue;
        const size_t first = printed.rfind('\n', at) + 1;
        return std::string(printed.substr(first, printed.find('\n', at + length) - first));
    }
    return "";
}

class RunComparison {
public:
    RunComparison(const ComparisonRequest& request, const Progress& progress) : request_(request), progress_(progress) {
        for (size_t side = 0; side < 2; ++side) {
            if (sideAt(side).kind == SideKind::Command) commands_.at(side) = parseCommand(sideAt(side).text);
        }
    }

    Compared compare() && {
        if (commands_[0] || commands_[1])
            say("Each command runs once, and may run a second time to find the operation at fault.");
        // A checkpoint is fed what the other side was.
        const size_t first = sideAt(0).kind == SideKind::Checkpoint ? 1 : 0;
        for (const size_t side : {first, 1 - first}) open(side);
        std::optional<Explainer> explainer(std::in_place, *traces_[0], *traces_[1], areBothPrograms(), progress_);
        const bool wasCompiled =
            explainer->explanation().cause && !explainer->explanation().diff.hasLayers && rerunEagerly();
        if (wasCompiled) {
            Explanation compiled = explainer->explanation();
            explainer.emplace(*traces_[0], *traces_[1], areBothPrograms(), progress_);
            if (!explainer->explanation().cause && compiled.cause) {
                compiled.cause->cause =
                    "The two agree once torch.compile is turned off, so compilation changes the result.";
                return finish(std::move(compiled));
            }
        }
        if (const auto wanted = explainer->wanted(); wanted && commands_[1]) descend(*explainer, *wanted);
        addFindingsOf(*explainer, *traces_[0], *traces_[1], progress_);
        return finish(explainer->explanation());
    }

private:
    const ComparedSide& sideAt(size_t side) const { return request_.sides.at(side); }
    bool areBothPrograms() const { return sideAt(0).kind == SideKind::Command && sideAt(1).kind == SideKind::Command; }
    void say(const std::string& what) const {
        if (request_.say) request_.say(what);
    }

    std::shared_ptr<TraceReader> record(size_t side, const CommandOptions& options, const std::string& name) {
        if (!result_.scratch) result_.scratch = std::make_shared<ScratchFolder>();
        const Path path = result_.scratch->path() / fmt::format("{}{}.gstrace", kOrdinals.at(side), name);
        const CommandRun run = runCommand(*commands_.at(side), path, options, progress_);
        if (name.empty()) runs_.at(side) = run;
        return std::make_shared<TraceReader>(path);
    }

    void open(size_t side) {
        constexpr size_t kMostSequences = 8;
        const ComparedSide& own = sideAt(side);
        if (own.kind == SideKind::Trace) {
            traces_.at(side) = openTrace(own.text, own.branch, own.request);
            return traces_.at(side)->requireSteps();
        }
        if (own.kind == SideKind::Checkpoint) {
            commands_.at(side) = feedingCommand(findModelFolder(own.text), *traces_.at(1 - side), request_.python,
                                                request_.trustsCode, kMostSequences);
        }
        say(fmt::format("Running the {}: {}", kOrdinals.at(side), own.text));
        // The reference measures a model's rounding, and explains a run's own bugs of the cache.
        const bool isOfUse = own.kind == SideKind::Command;
        traces_.at(side) = record(side, {isOfUse ? std::nullopt : std::optional(false)}, "");
    }

    bool rerunEagerly() {
        bool didAny = false;
        for (size_t side = 0; side < 2; ++side) {
            const TraceReader& trace = *traces_.at(side);
            const auto isCompiled = [&](const StepOutline& step) {
                const auto record = trace.recordOrStandIn(step.step);
                return !record->layers.empty() && record->layers[0].norm.values.empty() && !record->pool;
            };
            if (!commands_.at(side) || !std::ranges::any_of(trace.steps(), isCompiled)) continue;
            say(fmt::format("Running the {} again without torch.compile, which hides its layers", kOrdinals.at(side)));
            traces_.at(side) = record(side, {.compiles = false}, "-eager");
            didAny = true;
        }
        return didAny;
    }

    /// Nothing if the second run did not compute what the first did.
    std::optional<OperationSlice> operationsOf(size_t side, const OperationSlice& focus) {
        if (!commands_.at(side)) return OperationSlice();
        say(fmt::format("Running the {} again, to record the operations of step {}", kOrdinals.at(side), focus.step));
        const auto again = record(side, {.compiles = false, .focus = focus}, "-again");
        std::vector<OperationSlice> found = again->attachments<OperationSlice>();
        const TraceReader& before = *traces_.at(side);
        if (found.empty() || focus.step >= std::ssize(again->steps())) {
            notes_.push_back(fmt::format("The operations of the {} run could not be recorded.", kOrdinals.at(side)));
            return std::nullopt;
        }
        const auto step = before.record(focus.step);
        const auto repeated = again->record(focus.step);
        if (step->ids == repeated->ids &&
            (!differAt(*step, *repeated, focus, before.model(step->model).dtype) || differInWeights(before, *again)))
            return std::move(found[0]);
        notes_.push_back(
            fmt::format("The {} program computed something else when it was run again, so its operations were not "
                        "compared. Seed it, or decode greedily.",
                        kOrdinals.at(side)));
        return std::nullopt;
    }

    /// A weight that is never loaded is random each time, and is just as wrong in the repeat.
    static bool differInWeights(const TraceReader& a, const TraceReader& b) {
        return !std::ranges::equal(a.attachments<ModelContents>(), b.attachments<ModelContents>(),
                                   [](const ModelContents& inA, const ModelContents& inB) {
                                       return compareWeights(inA.weights, inB.weights).differences.empty();
                                   });
    }

    static bool differAt(const StepRecord& a, const StepRecord& b, const OperationSlice& at, const std::string& dtype) {
        return genscope::compare(distancesBetween(probesAt(a, at.row, at.index), probesAt(b, at.row, at.index)),
                                 Tolerance(dtype))
            .differs();
    }

    void descend(Explainer& explainer, const std::array<OperationSlice, 2>& wanted) {
        if (!commands_[0] && wanted[1].target != "input") return;
        try {
            const auto b = operationsOf(1, wanted[1]);
            const auto a = b ? operationsOf(0, wanted[0]) : std::nullopt;
            if (a && b) explainer.addOperations(*a, *b);
        } catch (const InputError& error) {
            notes_.push_back(
                fmt::format("The second run failed, so the operations were not compared: {}", error.what()));
        }
    }

    /// With the same tokens, the first program prints their text and the second prints something near it.
    void judgePrinted(Explanation& told) const {
        const auto& sequences = told.diff.sequences;
        const size_t length = std::min(sequences[0].size(), sequences[1].size());
        const size_t prompt = told.diff.prompts[0].size();
        if (!areBothPrograms() || told.cause || told.diff.tie || length <= prompt || sequences[0].size() > length + 1 ||
            sequences[1].size() > length + 1)
            return;
        const auto pieceOf = [&](int64_t id) {
            return told.pieces[0].contains(id) ? std::optional(told.pieces[0].at(id)) : std::nullopt;
        };
        const std::string text = textOf(std::span(sequences[0]).subspan(prompt), pieceOf).value_or("");
        const std::string inA = printedFormOf(text, runs_[0].printed);
        const std::string inB = printedFormOf(text, runs_[1].printed);
        // Only a line that is all generated text says how that was decoded.
        if (inA.empty() || inB.empty() || text.find(inA) == std::string::npos ||
            runs_[1].printed.find(inA) != std::string::npos)
            return;
        told.cause = causeOf(
            "text-mismatch",
            "The two runs generate the same tokens, but print different text. " + describeTexts(inA, inB, "text"), "",
            "Check how the tokens are decoded, streamed and cut.");
        told.cause->step = told.cause->lastStep = traces_[1]->steps().back().step;
    }

    Compared finish(Explanation told) {
        judgePrinted(told);
        for (size_t side = 0; side < 2; ++side) {
            result_.traces.at(side) = traces_.at(side)->path();
            told.names.at(side) = sideAt(side).text;
            if (commands_.at(side) && runs_.at(side).status != 0) {
                told.notes.push_back(fmt::format("The {} program {}.", kOrdinals.at(side),
                                                 runs_.at(side).status
                                                     ? fmt::format("ended with status {}", *runs_.at(side).status)
                                                     : "was killed"));
            }
        }
        if (!told.cause && commands_[1] && runs_[1].status != 0 && runs_[0].status.value_or(1) == 0) {
            const Verdict verdict = checkTrace(*traces_[1]);
            const Finding* first = leadingFinding(verdict);
            told.cause =
                first != nullptr && isError(*first)
                    ? *first
                    : causeOf("step-failed",
                              "The runs agree as far as the second gets, but it fails and the first does not.");
        }
        std::ranges::copy(notes_, std::back_inserter(told.notes));
        result_.explanation = std::move(told);
        return std::move(result_);
    }

    const ComparisonRequest& request_;
    const Progress& progress_;
    std::array<std::optional<Command>, 2> commands_;
    std::array<CommandRun, 2> runs_{CommandRun{0}, CommandRun{0}};
    Compared result_;
    std::array<std::shared_ptr<TraceReader>, 2> traces_;
    std::vector<std::string> notes_;
};

}  // namespace

ComparedSide sideNamed(const std::string& text, bool mayBeCommand) {
    if (mayBeCommand && (text.ends_with(".py") || (!isPresent(text) && text.find_first_of(" \t") != std::string::npos)))
        return {SideKind::Command, text};
    if (text.ends_with(".py"))
        throw InputError(text, "it is a script, and genscope runs one only if it is given with --run");
    const bool isModel = kindOfFile(text) == FileKind::Model;
    // A missing file is more often a trace than the name of a model.
    const auto isCached = [&] { return std::ranges::count(cachedModelNames(), text) > 0; };
    const bool isName =
        !isPresent(text) &&
        (isCached() || (Path(text).has_parent_path() && !Path(text).has_extension() && Path(text).is_relative()));
    return {isModel && (isPresent(text) || isName) ? SideKind::Checkpoint : SideKind::Trace, text};
}

std::optional<std::array<ComparedSide, 2>> pairAmong(const std::vector<std::string>& paths,
                                                     const std::string& python) try {
    std::array<ComparedSide, 2> sides;
    for (size_t side = 0; side < 2 && paths.size() == 2; ++side) {
        const std::string& path = paths[side];
        if (path.empty() || (!isScript(path) && kindOfFile(path) == FileKind::Embeddings)) return std::nullopt;
        sides.at(side) =
            !isScript(path)
                ? sideNamed(path)
                : ComparedSide{SideKind::Command, (python.empty() ? "" : shellWord(python) + " ") + shellWord(path)};
    }
    const auto count = [&](SideKind kind) { return std::ranges::count(sides, kind, &ComparedSide::kind); };
    const auto isOneRun = [&] {
        return !openTrace(paths[0])->session().runId.empty() &&
               openTrace(paths[0])->session().runId == openTrace(paths[1])->session().runId;
    };
    if (paths.size() != 2 || paths[0] == paths[1] ||
        (count(SideKind::Trace) == 1 && count(SideKind::Checkpoint) == 1) ||
        (count(SideKind::Checkpoint) == 2 && findModelFolder(paths[0]) == findModelFolder(paths[1])) ||
        (count(SideKind::Trace) == 2 && isOneRun()))
        return std::nullopt;
    // Beside a script, the model or the trace is what works.
    if (sides[0].kind == SideKind::Command && sides[1].kind != SideKind::Command) std::swap(sides[0], sides[1]);
    return sides;
} catch (const InputError&) {
    return std::nullopt;  // opening it says what is wrong
}

Explanation explainTraces(const TraceReader& a, const TraceReader& b, const Progress& progress) {
    Explainer explainer(a, b, false, progress);
    addFindingsOf(explainer, a, b, progress);
    return explainer.explanation();
}

Compared compareSides(const ComparisonRequest& request, const Progress& progress) {
    const auto isCheckpoint = [](const ComparedSide& side) { return side.kind == SideKind::Checkpoint; };
    return std::ranges::all_of(request.sides, isCheckpoint) ? compareCheckpoints(request, progress)
                                                            : RunComparison(request, progress).compare();
}

}  // namespace genscope
