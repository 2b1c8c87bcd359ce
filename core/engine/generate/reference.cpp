#include "core/engine/generate/reference.h"

#include <cmath>
#include <utility>

#include "core/check/distances.h"
#include "core/check/sequence_tree.h"
#include "core/engine/device/ops.h"
#include "core/engine/generate/loop.h"
#include "core/engine/generate/restart.h"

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

std::vector<Segment> segmentsOf(std::span<const int64_t> path, const SequenceTree& tree) {
    std::vector<Segment> segments;
    for (const int64_t index : path) {
        const SequenceTree::Node& node = tree.nodes()[index];
        const auto kind = node.id == kNoToken ? Segment::Kind::Embeddings : Segment::Kind::Ids;
        if (segments.empty() || segments.back().kind != kind) segments.push_back({.kind = kind, .source = "the trace"});
        Segment& segment = segments.back();
        if (node.id != kNoToken) {
            segment.ids.push_back(node.id);
            continue;
        }
        const auto row = tree.embeddingOf(node);
        segment.embeddings.values.insert(segment.embeddings.values.end(), row.begin(), row.end());
        segment.embeddings.shape = {segment.length() + 1, std::ssize(row)};
    }
    return segments;
}

ReferenceRun runWhole(const std::shared_ptr<const LoadedModel>& model, std::vector<Segment> segments,
                      const Progress& progress) {
    Loop loop(model, {.cache = "none"});
    loop.append(std::move(segments));
    ReferenceRun run;
    const auto keepLast = [&](int64_t layer, const Tensor& hidden) {
        if (layer + 1 == std::ssize(model->info.layers)) run.lastHidden = ops::clone(hidden);
    };
    run.record = loop.step({}, {.progress = progress, .probe = {keepLast}}).record;
    return run;
}

void measure(const StepRecord& step, const Use& use, const ReferenceRun& run, int64_t position, const Decoder& decoder,
             ReferenceGap& gap) {
    if (run.record.error) {
        gap.problem = "the reference pass failed: " + run.record.error->message;
        return;
    }
    widen(gap, layerDistances(outputsAt(step, use.row * step.fed + use.index), outputsAt(run.record, position)),
          use.index);
    const RowRecord* outcome = step.outcomeOf(step.sequenceAt(use.row, use.index));
    if (outcome == nullptr || outcome->choiceIndex != use.index) return;
    if (gap.index.empty()) gap.index = {use.index};
    const TopK& top = outcome->top;
    const std::vector<float> logits = decoder.logitsOf(run.lastHidden.narrow(1, {position, position + 1}));
    std::vector<float> due;
    due.reserve(top.ids.size());
    for (const int64_t id : top.ids) due.push_back(Range{0, std::ssize(logits)}.contains(id) ? logits[id] : HUGE_VALF);
    gap.logits = std::max(gap.logits.value_or(0), logitDistance(top.logits, due));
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
        widen(widest, layerDistances(outputsAt(run.record, position), outputsAt(precise.record, position)), position);
    Rounding rounding;
    for (const float distance : widest.layers)
        rounding.layers.push_back(
            std::max(kBothSides * distance, rounding.layers.empty() ? 0 : rounding.layers.back()));
    return rounding;
}

}  // namespace

std::vector<ReferenceGap> measureAgainstReference(const TraceReader& trace,
                                                  const std::shared_ptr<const LoadedModel>& model,
                                                  const std::shared_ptr<const LoadedModel>& precise,
                                                  const Progress& progress) {
    if (trace.session().redacted) throw InputError(trace.path(), "the trace is redacted, so it has nothing to compare");
    requireSameModel(trace, model->info);
    SequenceTree tree(trace);
    std::vector<std::vector<Use>> uses;                        // by node
    std::map<std::pair<int64_t, int64_t>, ReferenceGap> gaps;  // by step and sequence
    const auto gapOf = [&](const StepRecord& step, const Use& use) -> ReferenceGap& {
        const SequenceRecord& sequence = step.sequenceAt(use.row, use.index);
        const ReferenceGap fresh{.step = use.step, .row = use.row, .request = sequence.request};
        return gaps.try_emplace({use.step, &sequence - step.sequences.data()}, fresh).first->second;
    };
    for (const StepOutline& outline : trace.steps()) {
        report(progress, 0, 1);
        const auto record = trace.recordOrStandIn(outline.step);
        const StepRecord& step = *record;
        const std::vector<int64_t> places = tree.add(record);
        uses.resize(tree.nodes().size());
        for (int64_t place = 0; place < std::ssize(places) && !step.failed; ++place) {
            const Use use{step.step, place / step.fed, place % step.fed};
            const Origin origin = step.originAt(use.row, use.index);
            if (places[place] != SequenceTree::kNone && step.model == 0) {
                uses[places[place]].push_back(use);
            } else if (origin != Origin::Padding && origin != Origin::Filler) {
                gapOf(step, use).problem = step.model != 0 ? "only the trace's first model was compared"
                                           : step.pool
                                               ? "some requests have an adapter or an image, or began before the trace"
                                               : "some steps go on from what the trace does not hold, or from an image";
            }
        }
    }
    WaitingPasses waiting([&](const Use& use, const ReferenceRun& run, int64_t position) {
        report(progress, static_cast<double>(use.step), static_cast<double>(trace.steps().size()));
        const auto step = trace.record(use.step);
        measure(*step, use, run, position, *model->decoder, gapOf(*step, use));
    });
    // Children come after their parents, so going backwards meets the longest sequences first.
    for (int64_t leaf = std::ssize(uses) - 1; leaf >= 0; --leaf) {
        if (uses[leaf].empty()) continue;
        std::vector<int64_t> path;
        for (int64_t node = leaf; node != SequenceTree::kNone; node = tree.nodes()[node].parent) path.push_back(node);
        std::ranges::reverse(path);
        ReferenceRun run = runWhole(model, segmentsOf(path, tree), progress);
        std::vector<std::pair<Use, int64_t>> onPath;
        for (int64_t position = 0; position < std::ssize(path); ++position) {
            for (const Use& use : std::exchange(uses[path[position]], {})) onPath.emplace_back(use, position);
        }
        std::ranges::stable_sort(onPath, {}, [](const auto& entry) { return entry.first.step; });
        if (precise) {
            gapOf(*trace.record(onPath.back().first.step), onPath.back().first).rounding =
                roundingBetween(run, runWhole(precise, segmentsOf(path, tree), progress));
        }
        waiting.add(std::move(run), onPath);
    }
    waiting.measureAll();
    model->requireUnchangedWeights();
    std::vector<ReferenceGap> ordered;
    ordered.reserve(gaps.size());
    for (auto& entry : gaps) ordered.push_back(std::move(entry.second));
    return ordered;
}

}  // namespace genscope
