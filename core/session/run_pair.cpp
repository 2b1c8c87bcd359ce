#include "core/session/run_pair.h"

#include <fmt/format.h>

#include "core/session/fed_checkpoint.h"
#include "core/session/opening.h"

namespace genscope {
namespace {

using SideKind = ComparedSide::Kind;

bool isInHalf(const TraceReader& trace) {
    return std::ranges::any_of(trace.steps(), [&](const StepOutline& step) {
        return step.fed > 0 && trace.model(step.model).dtype.ends_with("float16");
    });
}

/// A weight that is never loaded is random each time, and is just as wrong in the repeat.
bool differInWeights(const TraceReader& a, const TraceReader& b) {
    return !std::ranges::equal(a.attachments<ModelContents>(), b.attachments<ModelContents>(),
                               [](const ModelContents& inA, const ModelContents& inB) {
                                   return compareWeights(inA.weights, inB.weights).differences.empty();
                               });
}

Probes probesAt(const StepRecord& step, const OperationSlice& focus) {
    return probesAt(step, focus.row, focus.index);
}

}  // namespace

const char* ordinalOf(size_t side) {
    return side == 0 ? "first" : "second";
}

RunPair::RunPair(const ComparisonRequest& request, std::shared_ptr<ScratchFolder>& scratch, const Progress& progress)
    : request_(&request), scratch_(&scratch), progress_(&progress) {
    for (size_t side = 0; side < 2; ++side) {
        if (request.sides.at(side).kind == SideKind::Command)
            commands_.at(side) = parseCommand(request.host, request.sides.at(side).text);
    }
    if (isRun(0) || isRun(1))
        say("Each command runs up to four times, to look beneath its rounding and to find the operation at fault.");
    for (const size_t side : order()) {
        const ComparedSide& own = request.sides.at(side);
        if (own.kind == SideKind::Trace) {
            traces_.at(side) = openTrace(own.text, own.branch, own.request);
            traces_.at(side)->requireSteps();
            continue;
        }
        // The reference measures a model's rounding, and explains a run's own bugs of the cache.
        open(side, {own.kind == SideKind::Command ? std::nullopt : std::optional(false)});
    }
}

bool RunPair::areBothPrograms() const {
    return std::ranges::count(request_->sides, SideKind::Command, &ComparedSide::kind) == 2;
}

void RunPair::say(const std::string& what) const {
    if (request_->say) request_->say(what);
}

/// A checkpoint comes last, since it is fed what the other side was.
std::array<size_t, 2> RunPair::order() const {
    const size_t first = request_->sides[0].kind == SideKind::Checkpoint ? 1 : 0;
    return {first, 1 - first};
}

std::pair<std::shared_ptr<TraceReader>, CommandRun> RunPair::record(size_t side, CommandOptions options,
                                                                    const std::string& name) {
    if (!*scratch_) *scratch_ = std::make_shared<ScratchFolder>();
    const Path path =
        (*scratch_)->path() / fmt::format("{}{}{}.gstrace", ordinalOf(side), widens_ ? "-wide" : "", name);
    options.widens = widens_;
    CommandRun run = runCommand(*commands_.at(side), path, options, *progress_);
    return {std::make_shared<TraceReader>(path), std::move(run)};
}

void RunPair::open(size_t side, CommandOptions options) {
    constexpr size_t kMostSequences = 8;
    const ComparedSide& own = request_->sides.at(side);
    if (own.kind == SideKind::Checkpoint) {
        commands_.at(side) =
            feedingCommand(request_->host, request_->host->modelFolder(own.text), *traces_.at(1 - side),
                           request_->python, request_->trustsCode, kMostSequences);
    }
    say(widens_ ? fmt::format("Running the {} again, in float32", ordinalOf(side))
                : fmt::format("Running the {}: {}", ordinalOf(side), own.text));
    std::tie(traces_.at(side), runs_.at(side)) = record(side, std::move(options), "");
}

bool RunPair::rerunEagerly() {
    bool didAny = false;
    for (size_t side = 0; side < 2; ++side) {
        const TraceReader& trace = *traces_.at(side);
        const auto isCompiled = [&](const StepOutline& step) {
            const auto record = trace.recordOrStandIn(step.step);
            return !record->layers.empty() && record->layers[0].norm.values.empty() && !record->pool;
        };
        if (!isRun(side) || !std::ranges::any_of(trace.steps(), isCompiled)) continue;
        say(fmt::format("Running the {} again without torch.compile, which hides its layers", ordinalOf(side)));
        traces_.at(side) = record(side, {.compiles = false}, "-eager").first;
        didAny = true;
    }
    return didAny;
}

/// A GPU that is too small only fails the run, but a host would swap or kill something.
bool RunPair::fitsInFloat32(size_t side) const {
    constexpr int64_t kBytesPerWeight = 8;  // as the file has it, in float32, and some to spare
    return kBytesPerWeight * traces_.at(side)->model().parameters < request_->host->availableMemory();
}

std::optional<RunPair> RunPair::widened(const std::optional<Foci>& guess) {
    // llama.cpp has no way to compute in float32.
    if (traces_[0]->model().isGguf || traces_[1]->model().isGguf) return std::nullopt;
    const std::array areHalves{isInHalf(*traces_[0]), isInHalf(*traces_[1])};
    if ((!areHalves[0] && !areHalves[1]) || (areHalves[0] && !isRun(0)) || (areHalves[1] && !isRun(1)))
        return std::nullopt;
    const auto giveUp = [&](size_t side, const std::string& why) {
        notes_.push_back(fmt::format("The {} could not be run in float32, because {}.", ordinalOf(side), why));
        return std::nullopt;
    };
    for (size_t side = 0; side < 2; ++side) {
        if (areHalves.at(side) && !fitsInFloat32(side)) return giveUp(side, "there is too little free memory");
    }
    RunPair wide = *this;
    wide.widens_ = true;
    wide.notes_.clear();
    for (const size_t side : order()) {
        const bool isFed = request_->sides.at(side).kind == SideKind::Checkpoint;
        if (!isRun(side) || (!areHalves.at(side) && !guess && !isFed)) continue;
        try {
            wide.open(side, {.compiles = false, .focus = guess ? std::optional(guess->at(side)) : std::nullopt});
        } catch (const InputError&) {
            return giveUp(side, "it then fails");
        }
        if (wide.runs_.at(side).status != runs_.at(side).status) return giveUp(side, "it then ends otherwise");
    }
    return wide;
}

std::optional<RunPair::Foci> RunPair::operationsAtHand(const Explainer& explainer, const Foci& wanted) const {
    Foci held;
    for (size_t side = 0; side < 2; ++side) {
        std::vector<OperationSlice> found = traces_.at(side)->attachments<OperationSlice>();
        const auto placeOf = [](const OperationSlice& each) { return std::tie(each.step, each.target, each.layer); };
        if (!widens_ || found.empty() || placeOf(found[0]) != placeOf(wanted.at(side))) return std::nullopt;
        held.at(side) = std::move(found[0]);
    }
    const TraceDiff& diff = explainer.explanation().diff;
    if (!diff.errors.first) return std::nullopt;
    const std::array steps{traces_[0]->record(held[0].step), traces_[1]->record(held[1].step)};
    const std::vector<float> there =
        distancesAt(diff.stages, probesAt(*steps[0], held[0]), probesAt(*steps[1], held[1]));
    return there[diff.errors.first->stage] >= diff.errors.first->distance / 2 ? std::optional(std::move(held))
                                                                              : std::nullopt;
}

/// Nothing if the second run did not compute what the first did.
std::optional<OperationSlice> RunPair::operationsOf(size_t side, const OperationSlice& focus) {
    if (!isRun(side)) return OperationSlice();
    say(fmt::format("Running the {} again, to record the operations of step {}", ordinalOf(side), focus.step));
    const auto again = record(side, {.compiles = false, .focus = focus}, "-again").first;
    std::vector<OperationSlice> found = again->attachments<OperationSlice>();
    const TraceReader& before = *traces_.at(side);
    if (found.empty() || focus.step >= std::ssize(again->steps())) {
        notes_.push_back(fmt::format("The operations of the {} run could not be recorded.", ordinalOf(side)));
        return std::nullopt;
    }
    const auto step = before.record(focus.step);
    const auto repeated = again->record(focus.step);
    const auto differs = [&] {
        return compare(distancesBetween(probesAt(*step, focus), probesAt(*repeated, focus)),
                       Tolerance(before.model(step->model).dtype))
            .differs();
    };
    if (step->ids == repeated->ids && (!differs() || differInWeights(before, *again))) return std::move(found[0]);
    notes_.push_back(
        fmt::format("The {} program computed something else when it was run again, so its operations were not "
                    "compared. Seed it, or decode greedily.",
                    ordinalOf(side)));
    return std::nullopt;
}

void RunPair::descend(Explainer& explainer) {
    const std::optional<Foci> wanted = explainer.wanted();
    if (!wanted || !isRun(1) || (!isRun(0) && wanted->at(1).target != "input")) return;
    if (const auto held = operationsAtHand(explainer, *wanted))
        return explainer.addOperations(held->at(0), held->at(1));
    try {
        const auto b = operationsOf(1, wanted->at(1));
        const auto a = b ? operationsOf(0, wanted->at(0)) : std::nullopt;
        if (a && b) explainer.addOperations(*a, *b);
    } catch (const InputError& error) {
        notes_.push_back(fmt::format("The second run failed, so the operations were not compared: {}", error.what()));
    }
}

}  // namespace genscope
