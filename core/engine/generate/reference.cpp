#include "core/engine/generate/reference.h"

#include <cmath>
#include <limits>
#include <utility>

#include "core/compare/stages.h"
#include "core/engine/device/ops.h"
#include "core/engine/generate/loop.h"
#include "core/engine/generate/restart.h"
#include "core/sequences/sequence_tree.h"

namespace genscope {
namespace {

/// Where a step computed a node.
struct Use {
    int64_t step;
    int64_t row;
    int64_t index;
};

struct ReferenceRun {
    StepRecord record;
    Tensor lastHidden;  // [1, length, width]
};

ReferenceRun runWhole(const std::shared_ptr<const LoadedModel>& model, std::vector<Segment> segments,
                      const Progress& progress, bool takesParts = false) {
    Loop loop(model, {.cache = "none"});
    loop.append(std::move(segments));
    ReferenceRun run;
    const auto keepLast = [&](int64_t layer, const Tensor& hidden) {
        if (layer + 1 == std::ssize(model->info.layers)) run.lastHidden = ops::clone(hidden);
    };
    run.record =
        loop.step({}, {.progress = progress, .probe = {.layerOutput = keepLast, .takesParts = takesParts}}).record;
    return run;
}

/// The head costs as much as many layers, so it is the first thing to be left out when time is short.
void measure(const StepRecord& step, const Use& use, const ReferenceRun& run, int64_t position, const Decoder& decoder,
             ReferenceGap& gap, bool comparesLogits, std::span<const Stage> stages) {
    if (run.record.error) {
        gap.problem = "the model could not be run on the whole sequence: " + run.record.error->message;
        return;
    }
    const Probes ours = probesAt(step, use.row, use.index);
    Probes theirs = probesAt(run.record, 0, position);
    theirs.logits = {};
    if (theirs.parts.size() != ours.parts.size()) theirs.parts.clear();
    if (comparesLogits && !ours.logits.ids.empty()) {
        const std::vector<float> all = decoder.logitsOf(run.lastHidden.narrow(1, {position, position + 1}));
        std::vector<float> logits;
        for (const int64_t id : ours.logits.ids)
            logits.push_back(Range{0, std::ssize(all)}.contains(id) ? all[id] : HUGE_VALF);
        theirs.logits = logitsOfSameTokens(ours.logits, std::move(logits));
    }
    widen(gap, distancesBetween(ours, theirs), use.index);
    if (!stages.empty()) gap.parts.push_back(distancesAt(stages, ours, theirs));
}

/// Holds the passes of many rows, so that a step is read once for them all.
class WaitingPasses {
public:
    using Measure = std::function<void(const Use&, const ReferenceRun&, int64_t position)>;

    explicit WaitingPasses(Measure measure) : measure_(std::move(measure)) {}

    void add(ReferenceRun run, std::span<const std::pair<Use, int64_t>> onPath) {
        constexpr int64_t kMostFloats = int64_t{1} << 25;
        for (const auto& [use, position] : onPath) uses_.push_back({use, runs_.size(), position});
        floats_ += run.record.failed ? 0 : run.record.fed * run.lastHidden.shape()[2];
        for (const LayerRecord& layer : run.record.layers) floats_ += std::ssize(layer.projection.values);
        runs_.push_back(std::move(run));
        if (floats_ > kMostFloats) measureAll();
    }

    void measureAll() {
        std::ranges::stable_sort(uses_, {}, [](const Waiting& waiting) { return waiting.use.step; });
        for (const auto& [use, run, position] : uses_) measure_(use, runs_[run], position);
        uses_.clear();
        runs_.clear();
        floats_ = 0;
    }

private:
    struct Waiting {
        Use use;
        size_t run;
        int64_t position;
    };

    Measure measure_;
    std::vector<ReferenceRun> runs_;
    std::vector<Waiting> uses_;
    int64_t floats_ = 0;
};

Rounding roundingBetween(const ReferenceRun& run, const ReferenceRun& precise) {
    // Two runs that both round lie further apart than either does from the truth.
    constexpr float kBothSides = 1.5F;
    ReferenceGap widest;
    for (int64_t position = 0; position < run.record.fed && !run.record.failed && !precise.record.failed; ++position)
        widen(widest, distancesBetween(probesAt(run.record, 0, position), probesAt(precise.record, 0, position)),
              position);
    Rounding rounding;
    for (const float distance : widest.layers)
        rounding.layers.push_back(
            std::max(kBothSides * distance, rounding.layers.empty() ? 0 : rounding.layers.back()));
    std::vector<std::vector<float>> byPart;
    for (int64_t position = 0; position < run.record.fed && !run.record.failed && !precise.record.failed; ++position) {
        const std::vector<Probe> ours = partsIn(run.record.parts, position);
        const std::vector<Probe> theirs = partsIn(precise.record.parts, position);
        byPart.resize(ours.size());
        for (size_t part = 0; part < ours.size(); ++part)
            byPart[part].push_back(distanceBetween(ours[part], theirs[part]));
    }
    std::ranges::transform(byPart, std::back_inserter(rounding.parts), medianOf);
    return rounding;
}

using Clock = ReferenceBudget::Clock;

constexpr const char* kOutOfTime =
    "some steps were not run again, so that the run takes at most 25% longer; --verify runs them";
constexpr const char* kEdited = "a step was edited by hand, so later steps are expected to differ";

/// For a run of the engine's own, which is held to the very model that made it.
struct OwnRun {
    int64_t first = 0;  // the steps before it have their gaps already
    Clock::time_point deadline = Clock::time_point::max();
};

class Measurement {
public:
    Measurement(const TraceReader& trace, std::shared_ptr<const LoadedModel> model, std::optional<OwnRun> own,
                const Progress& progress)
        : trace_(trace), model_(std::move(model)), own_(own), progress_(progress), tree_(trace) {}

    std::vector<ReferenceGap> gaps(const std::shared_ptr<const LoadedModel>& precise) {
        placeSteps();
        // In float32 the layers' outputs show all that their parts would.
        const auto stages = !precise ? std::vector<Stage>() : stagesOf(trace_.model(), trace_.model());
        WaitingPasses waiting([&](const Use& use, const ReferenceRun& run, int64_t position) {
            report(progress_, static_cast<double>(use.step), static_cast<double>(trace_.steps().size()));
            const auto step = trace_.record(use.step);
            measure(*step, use, run, position, *model_->decoder, gapOf(*step, use), !isLate(), stages);
        });
        // Children come after their parents, so going backwards meets the longest sequences first.
        for (int64_t leaf = std::ssize(uses_) - 1; leaf >= 0; --leaf) {
            if (!uses_[leaf].empty()) runUpTo(leaf, precise, waiting);
        }
        waiting.measureAll();
        model_->requireUnchangedWeights();
        std::vector<ReferenceGap> ordered;
        ordered.reserve(gaps_.size());
        for (auto& entry : gaps_) ordered.push_back(std::move(entry.second));
        return ordered;
    }

private:
    bool isLate() const { return own_ && Clock::now() > own_->deadline; }

    ReferenceGap& gapOf(const StepRecord& step, const Use& use) {
        const SequenceRecord& sequence = step.sequenceAt(use.row, use.index);
        const ReferenceGap fresh{.step = use.step, .row = use.row, .request = sequence.request};
        return gaps_.try_emplace({use.step, &sequence - step.sequences.data()}, fresh).first->second;
    }

    void decline(const Use& use, const std::string& why) {
        // The engine has one sequence in each row.
        gaps_[{use.step, use.row}] = {.step = use.step, .row = use.row, .problem = why, .outOfTime = why == kOutOfTime};
    }

    void placeSteps() {
        const auto began = Clock::now();
        const auto changesModel = [](const std::string& edit) { return !edit.starts_with("choose"); };
        for (const StepOutline& outline : trace_.steps()) {
            report(progress_, 0, 1);
            const auto record = trace_.recordOrStandIn(outline.step);
            // Reading the steps may take a quarter of the time: they are read once more, and the passes need the rest.
            const bool isSlow = own_ && Clock::now() - began > (own_->deadline - began) / 4;
            if (isSlow || (own_ && std::ranges::any_of(record->edits, changesModel))) {
                decline({std::max(outline.step, own_->first), 0, 0}, isSlow ? kOutOfTime : kEdited);
                return;
            }
            const std::vector<int64_t> places = tree_.add(record);
            uses_.resize(tree_.nodes().size());
            if (!record->failed && (!own_ || outline.step >= own_->first)) place(*record, places);
        }
    }

    void place(const StepRecord& step, std::span<const int64_t> places) {
        for (int64_t place = 0; place < std::ssize(places); ++place) {
            const Use use{step.step, place / step.fed, place % step.fed};
            const Origin origin = step.originAt(use.row, use.index);
            if (places[place] != SequenceTree::kNone && step.model == 0) {
                uses_[places[place]].push_back(use);
            } else if (origin != Origin::Padding && origin != Origin::Filler) {
                gapOf(step, use).problem =
                    step.model != 0 ? "only the trace's first model was compared"
                    : step.pool     ? "some requests have an adapter or an image, or began before the trace"
                                    : "some steps continue from an image, or from context that is not in the trace";
            }
        }
    }

    /// Nothing if its first layers show that it would not end in time. A shorter one then still may.
    std::optional<ReferenceRun> runInTime(std::span<const int64_t> path) {
        if (!own_) return runWhole(model_, tree_.segmentsOf(path), progress_, model_->info.dtype != "float32");
        constexpr double kFirstShare = 0.05;
        constexpr double kMargin = 0.8;
        const auto began = Clock::now();
        const std::chrono::duration<double> left = own_->deadline - began;
        const int64_t before = longest_;
        const Progress paced = [&](double share) {
            report(progress_, share, 1);
            const double fits = left * std::max(share, kFirstShare) / (Clock::now() - began);
            if (fits >= 1) return;
            longest_ = static_cast<int64_t>(kMargin * fits * static_cast<double>(path.size()));
            throw Cancelled();
        };
        try {
            return runWhole(model_, tree_.segmentsOf(path), paced);
        } catch (const Cancelled&) {
            if (longest_ == before) throw;
            return std::nullopt;
        }
    }

    /// By a generous guess: the hidden states of the whole sequence, and a cache for it.
    bool hasRoomFor(int64_t positions) const {
        constexpr int64_t kBytesForEachValue = 4;
        constexpr int64_t kActivations = 32;
        constexpr int64_t kNegligible = int64_t{1} << 26;
        const int64_t needed =
            positions * model_->info.width * kBytesForEachValue * (kActivations + std::ssize(model_->info.layers));
        return !own_ || needed < kNegligible || needed < availableMemory(model_->decoder->firstDevice()) / 2;
    }

    void runUpTo(int64_t leaf, const std::shared_ptr<const LoadedModel>& precise, WaitingPasses& waiting) {
        const int64_t length = tree_.nodes()[leaf].position + 1;
        const bool hasRoom = length > longest_ || hasRoomFor(length);
        std::vector<int64_t> path;
        std::optional<ReferenceRun> run;
        if (hasRoom && length <= longest_ && !isLate()) {
            path = tree_.pathTo(leaf);
            run = runInTime(path);
        }
        if (!run) {
            for (const Use& use : uses_[leaf])
                decline(use, hasRoom ? kOutOfTime : "a pass over the whole sequence needs more memory than is free");
            return;
        }
        std::vector<std::pair<Use, int64_t>> onPath;
        for (int64_t position = 0; position < std::ssize(path); ++position) {
            for (const Use& use : std::exchange(uses_[path[position]], {})) onPath.emplace_back(use, position);
        }
        std::ranges::stable_sort(onPath, {}, [](const auto& entry) { return entry.first.step; });
        if (precise) {
            gapOf(*trace_.record(onPath.back().first.step), onPath.back().first).rounding =
                roundingBetween(*run, runWhole(precise, tree_.segmentsOf(path), progress_, true));
        }
        waiting.add(std::move(*run), onPath);
    }

    const TraceReader& trace_;
    std::shared_ptr<const LoadedModel> model_;
    std::optional<OwnRun> own_;
    const Progress& progress_;
    SequenceTree tree_;
    std::vector<std::vector<Use>> uses_;                        // by node
    std::map<std::pair<int64_t, int64_t>, ReferenceGap> gaps_;  // by step and sequence
    int64_t longest_ = std::numeric_limits<int64_t>::max();     // that there is time for
};

}  // namespace

std::vector<ReferenceGap> measureAgainstReference(const TraceReader& trace,
                                                  const std::shared_ptr<const LoadedModel>& model,
                                                  const std::shared_ptr<const LoadedModel>& precise,
                                                  const Progress& progress) {
    if (trace.session().redacted) throw InputError(trace.path(), "the trace is redacted, so it has nothing to compare");
    requireSameModel(trace, model->info);
    return Measurement(trace, model, {}, progress).gaps(precise);
}

std::vector<ReferenceGap> ReferenceBudget::measure(const TraceReader& trace,
                                                   const std::shared_ptr<const LoadedModel>& model, int64_t first,
                                                   const Progress& progress) {
    constexpr std::chrono::seconds kFree{2};
    const auto began = Clock::now();
    OwnRun own{first};
    if (isTimed_) own.deadline = began + std::max<Clock::duration>(kFree, earned_ / 4) - spent_;
    std::vector<ReferenceGap> gaps = Measurement(trace, model, own, progress).gaps(nullptr);
    spent_ += Clock::now() - began;
    return gaps;
}

}  // namespace genscope
