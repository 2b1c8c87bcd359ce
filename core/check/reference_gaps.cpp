#include "core/check/reference_gaps.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/cause_finder.h"
#include "core/check/reference_parts.h"
#include "core/check/rule.h"
#include "core/check/visibility.h"
#include "core/compare/probes.h"

namespace genscope {
namespace {

constexpr const char* kRule = "reference-mismatch";

ReferenceGap measure(const StepRecord& step, const ModelInfo& model, const ReferenceOutput& output) {
    ReferenceGap gap{.step = step.step,
                     .row = output.row,
                     .withoutHooks = output.withoutHooks,
                     .madeMask = output.madeMask,
                     .unseenPast = output.unseenPast};
    if (!Range{0, step.rows}.contains(output.row) || output.indices.empty() || output.indices.back().end > step.fed) {
        gap.problem = "a reference output does not match the shape of its step";
        return gap;
    }
    const int64_t last = output.indices.back().end - 1;
    const SequenceRecord& sequence = step.sequenceAt(output.row, last);
    const std::vector<Stage> stages = output.parts.values.empty() ? std::vector<Stage>() : stagesOf(model, model);
    int64_t offset = 0;
    for (const Range run : output.indices) {
        for (int64_t index = run.begin; index < run.end && !output.layers.empty(); ++index, ++offset) {
            const Probes ours = probesAt(step, output.row, index);
            Probes theirs = probesIn(output.layers, output.projection.values, output.norm.values, offset);
            theirs.parts = partsIn(output.parts, offset);
            widen(gap, distancesBetween(ours, theirs), index);
            if (!stages.empty()) gap.parts.push_back(distancesAt(stages, ours, theirs));
        }
    }
    if (const RowRecord* outcome = step.outcomeOf(sequence))
        widen(gap, distancesBetween({{}, outcome->top}, {{}, logitsOfSameTokens(outcome->top, output.logits)}), last);
    gap.windows.resize(gap.layers.size(), -1);
    for (size_t line = 0; line < output.layers.size() && output.layers[line] < std::ssize(gap.windows); ++line)
        gap.windows[output.layers[line]] = output.windows[line];
    for (const int64_t index : std::span(gap.index).first(gap.layers.size()))
        gap.places.push_back(output.past + countIn(intersect(output.indices, Runs{{0, index}})));
    gap.request = sequence.request;
    if (gap.layers.empty() && !gap.logits) gap.problem = "neither a layer's output nor the logits could be read";
    return gap;
}

/// A gap that rounding does not explain.
struct Excess : Comparison {
    const ReferenceGap* gap;
    const Tolerance* ofModel;
};

std::optional<Excess> firstExcess(const ReferenceGap& gap, const ModelInfo& model, const Tolerance& tolerance,
                                  const std::map<const ReferenceGap*, Comparison>& ofParts) {
    Distances distances{gap.layers, gap.logits};
    distances.layers.resize(std::min(distances.layers.size(), model.layers.size()));
    Comparison found = compare(distances, tolerance);
    if (const auto part = ofParts.find(&gap);
        part != ofParts.end() && (!found.layer || part->second.layer <= found.layer))
        found = part->second;
    return found.differs() ? std::optional(Excess{found, &gap, &tolerance}) : std::nullopt;
}

/// Whether rounding can change which experts a token goes to, at this layer or before it.
bool routingCanFlip(const ModelInfo& model, int64_t layer) {
    if (!model.dtype.ends_with("float16") && model.dtype != "int8") return false;
    const auto layers = std::span(model.layers).first(std::min(layer + 1, std::ssize(model.layers)));
    return std::ranges::any_of(
        layers, [](const LayerInfo& info) { return std::ranges::count(info.blocks, "moe", &ModuleInfo::kind) > 0; });
}

/// An excess in its step.
struct Site {
    const Excess& excess;
    const StepRecord& step;
    const ModelInfo& model;
    std::optional<CauseFinder> finder;

    int64_t row() const { return std::clamp<int64_t>(excess.gap->row, 0, step.rows - 1); }
    int64_t index() const {
        const std::vector<int64_t>& worst = excess.gap->index;
        const auto layer = static_cast<size_t>(excess.layer.value_or(0));
        return layer < worst.size() && Range{0, step.fed}.contains(worst[layer]) ? worst[layer] : step.fed - 1;
    }
    const SequenceRecord& sequence() const { return step.sequenceAt(row(), index()); }
    int64_t sequenceIndex() const { return &sequence() - step.sequences.data(); }
    const MaskRecord* mask() const {
        const LayerRecord* layer = excess.layer ? step.findLayer(*excess.layer) : nullptr;
        const MaskRecord* mask = layer != nullptr && layer->mask ? &step.masks[*layer->mask] : nullptr;
        return mask != nullptr && mask->kind != kRecurrent && fits(*mask, step) ? mask : nullptr;
    }
    /// The window that the layer applied in the reference pass.
    std::optional<int64_t> windowOf(int64_t layer) const {
        const std::vector<int64_t>& windows = excess.gap->windows;
        return layer < std::ssize(windows) && windows[layer] > 0 ? std::optional(windows[layer]) : std::nullopt;
    }
    const KeyRead* read() const { return mask() == nullptr ? nullptr : findRead(*mask(), sequenceIndex()); }
};

/// Rows that have moved further than this are as far from themselves as from one another.
constexpr double kMostQuantised = 0.6;

bool isRounded(const KeyRead& read, const Tolerance& tolerance) {
    return read.drift > tolerance.at(0) / 4 && read.drift < kMostQuantised;
}

/// Values that are not quite their projection's are the model's own doing, and not its cache's, if a step that starts a
/// sequence has them and agrees with the reference.
bool showsOwnDrift(const StepRecord& step, const Tolerance& tolerance) {
    return std::ranges::any_of(step.masks, [&](const MaskRecord& mask) {
        return std::ranges::any_of(mask.reads, [&](const KeyRead& read) { return isRounded(read, tolerance); });
    });
}

/// Why the step need not agree with a cache-free pass, or nothing.
const char* excuseFor(const Site& site, bool driftsAnyway) {
    if (site.sequence().guessed) return "some steps differ, but the trace does not show what they continue from";
    for (LayerMask& taken : attentionMasks(site.step, site.model)) {
        if (taken.mayHaveWindow) taken.window = site.windowOf(taken.layer);
        const KeyRead* read = findRead(*taken.mask, site.sequenceIndex());
        if (taken.layer > site.excess.layer.value_or(taken.layer)) continue;
        const std::vector<int64_t>& places = site.excess.gap->places;
        if (site.excess.gap->madeMask && taken.layer < std::ssize(places) &&
            countIn(slotsSeen(*taken.mask, site.row(), site.index())) <= places[taken.layer])
            return "the caller's attention mask hides keys, and the reference cannot build it for the whole sequence";
        if (read == nullptr) continue;
        // One key short of a window is a mistake, and no budget.
        const Runs evicted = evictedKeys(taken, site.sequence(), site.sequenceIndex());
        const bool fillsWindow = taken.window && endOf(site.sequence()) >= *taken.window;
        if (countIn(evicted) > (fillsWindow ? 1 : 0))
            return "keys were evicted from the KV cache, so later steps are expected to differ from a cache-free pass";
        if (std::ranges::count(read->strays, kUnknownKey, &StrayKeys::kind) > 0)
            return "the KV cache holds keys that no recorded step wrote";
        const bool isFaint = !site.excess.part.empty() && read->drift > 0 && read->drift < kMostQuantised;
        if ((isFaint || isRounded(*read, *site.excess.ofModel)) && !(driftsAnyway && read->altered.empty()))
            return "the KV cache rounds its contents, as a quantised one does, so later steps are expected to differ";
    }
    return nullptr;
}

/// Its facts add to those of the mismatch.
Observation explanationOf(const Site& site) {
    if (site.excess.gap->unseenPast) {
        return {"The KV cache was filled before the recording began, or before the model was changed.",
                "It probably holds the keys of another prompt or another model.",
                "Prefill the cache again from this prompt, unless it differs on purpose."};
    }
    if (site.excess.gap->layers.empty())
        return {"No layer's output could be compared, so the first wrong layer is unknown."};
    if (!site.excess.layer)
        return {"Every layer matches.", "", "Check the final norm, the LM head and any logit scaling."};
    const KeyRead* read = site.read();
    if (read != nullptr && read->valuesAreKeys) {
        return {.cause = fmt::format("The cached values of {} have been replaced by their keys.",
                                     describeSlots(read->altered)),
                .fix = "Check the code that copies, joins or reorders the cache."};
    }
    if (read != nullptr && read->drift >= kMostQuantised) {
        return {.cause = fmt::format("The KV cache returned different keys and values for {} than were written to it.",
                                     describeSlots(read->altered)),
                .fix = "Check how they are stored, reshaped and read, unless you edit them on purpose."};
    }
    if (read != nullptr && !read->rotated.empty() && read->drift == 0) {
        return {fmt::format("The cached keys of {} changed after they were written, but the values did not.",
                            describeSlots(read->rotated)),
                "The keys are probably stored before the rotary embedding is applied, or rotated again at each step.",
                "Rotate each key once, before it is cached."};
    }
    const int64_t layer = *site.excess.layer;
    const std::vector<int64_t>& places = site.excess.gap->places;
    const MaskRecord* mask = site.mask();
    if (mask != nullptr && layer < std::ssize(places) && site.excess.gap->windows[layer] >= 0 &&
        (mask->kind == kFullAttention || mask->kind == kSlidingAttention)) {
        const int64_t due = std::min(places[layer] + 1, site.windowOf(layer).value_or(places[layer] + 1));
        const int64_t seen = countIn(slotsSeen(*mask, site.row(), site.index()));
        const bool hasLost = read != nullptr && !read->lost.empty();
        const Cause why =
            seen > due ? Cause{"The layer's sliding window is not applied in the cached step, or is wider there.",
                               "Mask the older keys in that step too."}
            : hasLost && !site.windowOf(layer)
                ? Cause{"The KV cache keeps only a sliding window, but the layer applies none without a cache.",
                        "Apply the same window in the attention mask."}
            : hasLost
                ? Cause{"The KV cache drops its oldest key too early, while it is still inside the sliding window.",
                        "Keep a whole window of keys."}
                : Cause{"The step's attention mask hides keys that the query should see.",
                        "Build the mask from the query's position in the whole sequence."};
        const std::string facts =
            fmt::format("The query sees {}, expected {} as in that pass.", countOf(seen, "key"), due);
        if (seen < due || (seen > due && site.windowOf(layer))) return {facts, why.cause, why.fix};
    }
    if (auto found = site.finder ? site.finder->causeIn(layer) : std::nullopt) return *found;
    if (site.sequence().past == 0)
        return {"No cache is involved yet.", "", "Check this layer's code, weights and inputs."};
    return {"All earlier layers match.", "", "Check how this layer uses its KV cache or recurrent state."};
}

Finding findingAt(const Site& site, int64_t lastStep) {
    const Excess& excess = site.excess;
    const int64_t slot = site.sequence().past + site.index() - site.sequence().begin;
    const std::string where = excess.layer ? fmt::format("layer {}, slot {}", *excess.layer, slot) : "the logits";
    const Observation why = explanationOf(site);
    Observation observation{
        .facts = fmt::format("Step {} diverges from a cache-free forward pass over the same sequence at {}{}. {} "
                             "differs by {}, but {} rounding explains only {}.{}{}",
                             site.step.step, where, describeOwner(site.step, site.sequence()),
                             excess.part.empty() ? "The output" : "What " + excess.part + " adds",
                             formatDistance(excess.distance), site.model.dtype, formatDistance(excess.tolerance),
                             why.facts.empty() ? "" : " ", why.facts),
        .cause = why.cause,
        .fix = why.fix,
        .layer = excess.layer,
        .row = site.row(),
        .request = site.sequence().request,
        .isWarning = excess.gap->unseenPast ||
                     (site.read() != nullptr && site.read()->drift >= kMostQuantised && !site.read()->valuesAreKeys)};
    Finding finding = findingOf(kRule, std::move(observation), site.step, site.model);
    finding.lastStep = lastStep;
    if (!excess.part.empty()) finding.part = excess.part;
    return finding;
}

std::vector<Diagnosis> diagnosesOf(const TraceReader& trace, Range steps) {
    std::vector<Diagnosis> diagnoses = trace.attachments<Diagnosis>(steps);
    std::erase_if(diagnoses, [&](const Diagnosis& each) {
        if (!Range{0, std::ssize(trace.steps())}.contains(each.step)) return true;
        const auto step = trace.recordOrStandIn(each.step);
        return !Range{0, std::ssize(trace.model(step->model).layers)}.contains(each.layer) ||
               !Range{0, step->rows}.contains(each.row) || !Range{0, step->fed}.contains(each.index);
    });
    return diagnoses;
}

/// A wrong state may hardly show in the step that makes it, but every later step reads it.
void judgeStates(const TraceReader& trace, const std::map<int64_t, Tolerance>& tolerances, Verdict& verdict) {
    for (const Diagnosis& diagnosis : diagnosesOf(trace, kAllSteps)) {
        const auto step = trace.record(diagnosis.step);
        const CauseFinder finder(diagnosis, *step, trace.model(step->model), tolerances.at(step->model));
        const auto distance = finder.stateDistance();
        const SequenceRecord& sequence = step->sequenceAt(diagnosis.row, diagnosis.index);
        if (!distance || sequence.guessed) continue;
        const Observation why = finder.causeOfState();
        Observation observation{
            .facts = fmt::format("After step {}, the state of layer {} differs by {} from that of a cache-free pass "
                                 "over the whole sequence, though the layer's output barely shows it yet. {}",
                                 step->step, diagnosis.layer, formatDistance(*distance), why.facts),
            .cause = why.cause,
            .fix = why.fix,
            .layer = diagnosis.layer,
            .row = diagnosis.row,
            .request = sequence.request};
        verdict.findings.push_back(findingOf(kRule, std::move(observation), *step, trace.model(step->model)));
        return;
    }
}

/// Format 1 stores gaps, and without their requests.
std::optional<int64_t> requestOf(const TraceReader& trace, const ReferenceGap& gap) {
    if (gap.request) return gap.request;
    const auto step = trace.recordOrStandIn(gap.step);
    return step->sequenceAt(std::clamp<int64_t>(gap.row, 0, step->rows - 1), 0).request;
}

/// One finding stands for all the steps from its own on, unless a later request's is graver: an error after a
/// warning, or one that no other rule explains after one that it does.
void tellExcesses(const TraceReader& trace, std::span<const Excess> excesses, Verdict& verdict) {
    constexpr int kUnexplained = 3;
    std::set<std::optional<int64_t>> met;
    int gravest = 0;
    int64_t lastStep = 0;
    for (const Excess& excess : excesses) {
        const int64_t before = std::exchange(lastStep, excess.gap->step);
        if (gravest == kUnexplained || !met.insert(requestOf(trace, *excess.gap)).second) continue;
        const auto step = trace.record(excess.gap->step);
        Site site{excess, *step, trace.model(step->model)};
        for (Diagnosis& diagnosis : diagnosesOf(trace, {step->step, step->step + 1}))
            site.finder.emplace(std::move(diagnosis), *step, site.model, *excess.ofModel);
        Finding finding = findingAt(site, excesses.back().gap->step);
        const bool isExplained = std::ranges::any_of(verdict.findings, [&](const Finding& cause) {
            return (isError(cause) || cause.isSuspicion) && explains(cause, finding);
        });
        const int weight = !isError(finding) ? 1 : isExplained ? 2 : kUnexplained;
        if (weight <= gravest) continue;
        if (std::exchange(gravest, weight) > 0) verdict.findings.back().lastStep = before;
        verdict.findings.push_back(std::move(finding));
        if (site.finder) site.finder->prove(verdict.findings);
    }
}

/// The steps that a branch shares with its parent count for the parent.
void noteCoverage(const TraceReader& trace, std::span<const ReferenceGap> gaps, const ReferenceCoverage& coverage,
                  float tolerance, Verdict& verdict) {
    std::set<int64_t> reached;
    for (const ReferenceGap& gap : gaps) reached.insert(gap.step);
    Coverage& own = verdict.reference.emplace(Coverage{.tolerance = tolerance});
    int64_t unreached = 0;
    for (const StepOutline& step : trace.steps()) {
        bool hasContent = false;
        for (int64_t row = 0; row < step.rows; ++row) hasContent |= step.feedsContent(row, {0, step.fed});
        if (step.failed || !hasContent) continue;
        unreached += reached.contains(step.step) ? 0 : 1;
        if (step.branch != trace.branch()) continue;
        ++own.steps;
        own.judged += coverage.judged.contains(step.step) && !coverage.doubtful.contains(step.step) ? 1 : 0;
    }
    if (unreached > 0)
        verdict.unchecked.try_emplace(kRule, "the reference was never run for " + countOf(unreached, "step"));
}

}  // namespace

std::vector<ReferenceGap> referenceGaps(const TraceReader& trace, int64_t first) {
    constexpr int64_t kStepsAtOnce = 256;
    std::vector<ReferenceGap> gaps = trace.attachments<ReferenceGap>({first, kAllSteps.end});
    for (int64_t begin = std::max(first, trace.steps().first()); begin < std::ssize(trace.steps());
         begin += kStepsAtOnce) {
        for (const ReferenceOutput& output : trace.attachments<ReferenceOutput>({begin, begin + kStepsAtOnce})) {
            if (output.step < std::ssize(trace.steps()))
                gaps.push_back(measure(*trace.recordOrStandIn(output.step),
                                       trace.model(trace.steps()[output.step].model), output));
        }
    }
    std::ranges::stable_sort(gaps, {}, &ReferenceGap::step);
    for (Rounding& rounding : trace.attachments<Rounding>({first, kAllSteps.end})) {
        auto gap = std::ranges::lower_bound(gaps, rounding.step, {}, &ReferenceGap::step);
        while (gap != gaps.end() && gap->rounding) ++gap;
        if (gap != gaps.end()) gap->rounding = std::move(rounding);
    }
    return gaps;
}

ReferenceCoverage judgeReference(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict) {
    ReferenceCoverage coverage;
    const auto decline = [&](const ReferenceGap& gap, const std::string& why) {
        verdict.unchecked.try_emplace(kRule, why);
        coverage.doubtful.insert(gap.step);
        coverage.ranOutOfTime = coverage.ranOutOfTime || gap.outOfTime;
    };
    const auto accept = [&](const ReferenceGap& gap) {
        coverage.judged.insert(gap.step);
        if (const auto request = requestOf(trace, gap))
            coverage.lastOf[*request] = std::max(coverage.lastOf[*request], gap.step);
    };
    std::map<int64_t, Tolerance> tolerances;
    for (const auto& [id, model] : trace.models()) tolerances.emplace(id, Tolerance(model.dtype));
    for (const ReferenceGap& gap : gaps) {
        if (gap.rounding && gap.step < std::ssize(trace.steps()))
            tolerances.at(trace.steps()[gap.step].model).widen(*gap.rounding);
    }
    const std::map<const ReferenceGap*, Comparison> ofParts = wrongParts(trace, gaps);
    std::vector<Excess> excesses;
    int64_t judgedSinceFirst = 0;
    float widest = 0;
    bool hooksMatter = trace.steps().first() > 0;  // the step that would tell may have been dropped
    std::set<int64_t> driftAnyway;                 // models
    for (const ReferenceGap& gap : gaps) {
        if (!gap.problem.empty()) decline(gap, gap.problem);
        if (!gap.problem.empty() || gap.step >= std::ssize(trace.steps())) continue;
        const ModelInfo& model = trace.model(trace.steps()[gap.step].model);
        const Tolerance& tolerance = tolerances.at(trace.steps()[gap.step].model);
        widest = std::max(widest, tolerance.at({}));
        if (const auto excess = firstExcess(gap, model, tolerance, ofParts)) {
            const auto step = trace.recordOrStandIn(gap.step);
            if (step->fed == 0) continue;
            const Site site{*excess, *step, model};
            // Hooks that leave a sequence's first step as it would be without them are taken only to watch.
            hooksMatter = hooksMatter || (gap.withoutHooks && site.sequence().past == 0);
            const char* excuse = hooksMatter && gap.withoutHooks
                                     ? "the model has hooks that seem to change its result, and the reference does not "
                                       "run them; pass record() a reference= that does"
                                     : excuseFor(site, driftAnyway.contains(step->model));
            if (excuse != nullptr) {
                decline(gap, excuse);
                coverage.excused.insert(gap.step);
                continue;
            }
            excesses.push_back(*excess);
        } else {
            accept(gap);
            const StepOutline& step = trace.steps()[gap.step];
            if (step.past == 0 && showsOwnDrift(*trace.recordOrStandIn(gap.step), tolerance))
                driftAnyway.insert(step.model);
        }
        judgedSinceFirst += excesses.empty() ? 0 : 1;
    }
    // A near tie between two experts throws one token off. A bug throws off most of those that follow it.
    constexpr int64_t kFewestToTell = 4;
    const bool persists = std::ssize(excesses) >= kFewestToTell && 4 * std::ssize(excesses) > 3 * judgedSinceFirst;
    std::erase_if(excesses, [&](const Excess& excess) {
        const ModelInfo& model = trace.model(trace.steps()[excess.gap->step].model);
        if (persists || !routingCanFlip(model, excess.layer.value_or(std::ssize(model.layers)))) return false;
        decline(*excess.gap,
                "a few steps differ after an MoE layer, perhaps from a near tie in routing; run in float32 to be sure");
        return true;
    });
    for (const Excess& excess : excesses) {
        accept(*excess.gap);
        coverage.wrong.insert(excess.gap->step);
    }
    noteCoverage(trace, gaps, coverage, widest, verdict);
    tellExcesses(trace, excesses, verdict);
    if (excesses.empty() && !verdict.unchecked.contains(kRule)) judgeStates(trace, tolerances, verdict);
    return coverage;
}

namespace rules {
Rule referenceMismatch() {
    return {.name = "reference-mismatch",
            .holdsWhen = "each layer's output matches a cache-free forward pass over the same sequence",
            .view = RuleView::Inputs,
            .causes = {"*"}};
}
}  // namespace rules

}  // namespace genscope
