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
#include "core/session/gguf_comparison.h"
#include "core/session/opening.h"
#include "core/session/run_pair.h"
#include "core/session/starting.h"
#include "core/target/llama_cpp.h"

namespace genscope {
namespace {

using SideKind = ComparedSide::Kind;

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

/// Whether the runs in float32 are those in half precision, as far as the step and the layer that they accuse.
bool isFaithful(const RunPair& half, const RunPair& wide, const Divergence& first, const Progress& progress) {
    return std::ranges::none_of(std::array<size_t, 2>{0, 1}, [&](size_t side) {
        const auto own = Explainer(half[side], wide[side], false, progress).explanation().diff.first;
        return own && own->kind == Divergence::Kind::Numbers && own->step <= (side == 0 ? first.inA : first.inB).step &&
               own->layer.value_or(INT64_MAX) <= first.layer.value_or(INT64_MAX);
    });
}

class RunComparison {
public:
    RunComparison(const ComparisonRequest& request, const Progress& progress)
        : request_(request), progress_(progress), runs_(request, result_.scratch, progress) {}

    Compared compare() && {
        Explainer explainer = runs_.explainer();
        if (Explanation compiled = explainer.explanation();
            compiled.cause && !compiled.diff.hasLayers && runs_.rerunEagerly()) {
            explainer = runs_.explainer();
            if (!explainer.explanation().cause) {
                compiled.cause->cause =
                    "The two agree once torch.compile is turned off, so compilation changes the result.";
                return finish(std::move(compiled));
            }
        }
        std::optional<RunPair> wide = explainer.mayBeSharpened() ? runs_.widened(explainer.wanted()) : std::nullopt;
        if (wide) {
            Explainer sharp = wide->explainer();
            const auto& first = sharp.explanation().diff.first;
            if ((!first || isFaithful(runs_, *wide, *first, progress_)) && explainer.yieldsTo(sharp)) {
                wide->descend(sharp);
                addFindingsOf(sharp, runs_[0], runs_[1], progress_);
                Explanation told = sharp.explanation();
                std::ranges::copy(wide->notes(), std::back_inserter(told.notes));
                return finish(std::move(told));
            }
        }
        runs_.descend(explainer);
        addFindingsOf(explainer, runs_[0], runs_[1], progress_);
        return finish(explainer.explanation());
    }

private:
    /// With the same tokens, the first program prints their text and the second prints something near it.
    void judgePrinted(Explanation& told) const {
        const auto& sequences = told.diff.sequences;
        const size_t length = std::min(sequences[0].size(), sequences[1].size());
        const size_t prompt = told.diff.prompts[0].size();
        if (!runs_.areBothPrograms() || told.cause || told.diff.tie || length <= prompt ||
            sequences[0].size() > length + 1 || sequences[1].size() > length + 1)
            return;
        const auto pieceOf = [&](int64_t id) {
            return told.pieces[0].contains(id) ? std::optional(told.pieces[0].at(id)) : std::nullopt;
        };
        const std::string text = textOf(std::span(sequences[0]).subspan(prompt), pieceOf).value_or("");
        const std::string inA = printedFormOf(text, runs_.runOf(0).printed);
        const std::string inB = printedFormOf(text, runs_.runOf(1).printed);
        // Only a line that is all generated text says how that was decoded.
        if (inA.empty() || inB.empty() || text.find(inA) == std::string::npos ||
            runs_.runOf(1).printed.find(inA) != std::string::npos)
            return;
        told.cause = causeOf(
            "text-mismatch",
            "The two runs generate the same tokens, but print different text. " + describeTexts(inA, inB, "text"), "",
            "Check how the tokens are decoded, streamed and cut.");
        told.cause->step = told.cause->lastStep = runs_[1].steps().back().step;
    }

    Compared finish(Explanation told) {
        judgePrinted(told);
        for (size_t side = 0; side < 2; ++side) {
            result_.traces.at(side) = runs_[side].path();
            told.names.at(side) = request_.sides.at(side).text;
            if (runs_.runOf(side).status != 0) {
                told.notes.push_back(fmt::format("The {} program {}.", ordinalOf(side),
                                                 runs_.runOf(side).status
                                                     ? fmt::format("ended with status {}", *runs_.runOf(side).status)
                                                     : "was killed"));
            }
        }
        if (!told.cause && runs_.runOf(1).status != 0 && runs_.runOf(0).status.value_or(1) == 0) {
            const Verdict verdict = checkTrace(runs_[1]);
            const Finding* first = leadingFinding(verdict);
            told.cause =
                first != nullptr && isError(*first)
                    ? *first
                    : causeOf("step-failed",
                              "The runs agree as far as the second gets, but it fails and the first does not.");
        }
        std::ranges::copy(runs_.notes(), std::back_inserter(told.notes));
        result_.explanation = std::move(told);
        return std::move(result_);
    }

    const ComparisonRequest& request_;
    const Progress& progress_;
    Compared result_;
    RunPair runs_;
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
    return {isModel && (isPresent(text) || isName || isGguf(text)) ? SideKind::Checkpoint : SideKind::Trace, text};
}

ComparedSide sideNamedOn(Host& host, const std::string& text, bool mayBeCommand) {
    if (!host.isRemote() || isScript(text)) return sideNamed(text, mayBeCommand);
    const Found::Kind kind = host.find(text).kind;
    if (mayBeCommand && kind == Found::Kind::Nothing && text.find_first_of(" \t") != std::string::npos)
        return {SideKind::Command, text};
    return {kind != Found::Kind::Folder && isNameOfTrace(text) ? SideKind::Trace : SideKind::Checkpoint, text};
}

std::optional<std::array<ComparedSide, 2>> pairAmong(const std::vector<std::string>& paths,
                                                     const std::string& python) try {
    std::array<ComparedSide, 2> sides;
    for (size_t side = 0; side < 2 && paths.size() == 2; ++side) {
        const std::string& path = paths[side];
        if (path.empty() || isNativeProgram(path) || (!isScript(path) && kindOfFile(path) == FileKind::Embeddings))
            return std::nullopt;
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
        (count(SideKind::Checkpoint) == 2 && std::ranges::none_of(paths, isGguf) &&
         findModelFolder(paths[0]) == findModelFolder(paths[1])) ||
        (count(SideKind::Trace) == 2 && isOneRun()))
        return std::nullopt;
    // Beside a script, the model or the trace is what works.
    if (sides[0].kind == SideKind::Command && sides[1].kind != SideKind::Command) std::swap(sides[0], sides[1]);
    return sides;
} catch (const InputError&) {
    return std::nullopt;  // opening it says what is wrong
}

std::array<ComparedSide, 2> pairOn(Host& host, const std::array<std::string, 2>& names, const Progress& progress) {
    std::array<ComparedSide, 2> sides;
    std::ranges::transform(names, sides.begin(), [&](const std::string& name) {
        ComparedSide side = sideNamedOn(host, name, true);
        if (side.kind == SideKind::Trace) side.text = fetchTrace(host, name, progress).copy;
        if (isScript(name) && host.find(name).kind == Found::Kind::File) side.text = shellWord(name);
        return side;
    });
    return sides;
}

Explanation explainTraces(const TraceReader& a, const TraceReader& b, const Progress& progress) {
    Explainer explainer(a, b, false, progress);
    addFindingsOf(explainer, a, b, progress);
    return explainer.explanation();
}

Compared compareSides(const ComparisonRequest& request, const Progress& progress) {
    const auto isTrace = [](const ComparedSide& side) { return side.kind == SideKind::Trace; };
    if (!std::ranges::all_of(request.sides, isTrace)) request.host->connect(progress);
    if (auto fault = faultOfLlamaRun(request, progress)) return std::move(*fault);
    const auto isCheckpoint = [](const ComparedSide& side) { return side.kind == SideKind::Checkpoint; };
    if (!std::ranges::all_of(request.sides, isCheckpoint)) return RunComparison(request, progress).compare();
    return isGguf(request.sides[0].text) || isGguf(request.sides[1].text) ? compareGguf(request, progress)
                                                                          : compareCheckpoints(request, progress);
}

}  // namespace genscope
