#include "core/compare/diff.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/alignment.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

struct Side {
    std::shared_ptr<const StepRecord> step;
    const Point& point;
    const Points& points;

    Where where() const { return {point.step, point.row, point.index}; }
    int64_t id() const { return step->idAt(point.row, point.index); }
    const SequenceRecord& sequence() const { return step->sequenceAt(point.row, point.index); }
    const RowRecord* prediction() const {
        const RowRecord* outcome = step->outcomeOf(sequence());
        return outcome != nullptr && outcome->choiceIndex == point.index ? outcome : nullptr;
    }
    bool hasLogits() const { return prediction() != nullptr && !prediction()->top.ids.empty(); }
    /// A loop's choice shows only in what it feeds next, if that is one more token.
    int64_t choice() const {
        if (prediction() == nullptr) return kNoToken;
        if (const int64_t id = step->chosenFor(sequence()); id != kNoToken) return id;
        const Point* next = points.after(point);
        const Point* later = next == nullptr ? nullptr : points.after(*next);
        const bool isOneMore =
            next != nullptr && next->step > point.step && (later == nullptr || later->step > next->step);
        return isOneMore ? points.nodeOf(*next).id : kNoToken;
    }
    bool stopsOnPurpose() const {
        return prediction() != nullptr && (prediction()->stop == "eos" || prediction()->stop == "criteria");
    }
};

std::optional<float> logitOf(const TopK& top, int64_t id) {
    const auto rank = static_cast<size_t>(std::ranges::find(top.ids, id) - top.ids.begin());
    return rank < top.logits.size() ? std::optional(top.logits[rank]) : std::nullopt;
}

/// Whether two tokens were chosen only because rounding put them in another order.
bool isNearTie(const Side& a, const Side& b) {
    if (!a.hasLogits() || !b.hasLogits()) return false;
    const RowRecord& inA = *a.prediction();
    const RowRecord& inB = *b.prediction();
    const auto tookBest = [](const TopK& top, int64_t id) { return logitOf(top, id) == top.logits[0]; };
    if (tookBest(inA.top, a.choice()) && tookBest(inB.top, b.choice())) return true;
    // A processor, such as a penalty, comes between. Then the one side that shows its result must tell.
    const TopK& scores = inA.processed.ids.empty() ? inB.processed : inA.processed;
    float apart = 0;
    for (const int64_t id : {a.choice(), b.choice()})
        apart += std::abs(logitOf(inA.top, id).value_or(NAN) - logitOf(inB.top, id).value_or(NAN));
    return std::abs(logitOf(scores, a.choice()).value_or(NAN) - logitOf(scores, b.choice()).value_or(NAN)) <= apart;
}

float distanceOfRows(std::span<const float> a, std::span<const float> b) {
    if (a.empty() || a.size() != b.size()) return NAN;
    const auto squares = [](std::span<const float> x) {
        return std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
    };
    const double apart = std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                                            [](double x, double y) { return (x - y) * (x - y); });
    return static_cast<float>(std::sqrt(apart / std::max({squares(a), squares(b), 1e-60})));
}

bool runsOnGpu(const ModelInfo& model) {
    return std::ranges::any_of(model.devices, [](const DeviceInfo& each) { return each.name.starts_with("cuda"); });
}

class ModelDiff {
public:
    ModelDiff(const TraceReader& a, const TraceReader& b, int64_t modelInA, int64_t modelInB,
              const DiffOptions& options, const Progress& progress)
        : a_(a),
          b_(b),
          options_(options),
          inA_(a, modelInA, progress),
          inB_(b, modelInB, progress),
          pairs_(align(inA_, inB_)),
          diff_{.modelInA = modelInA, .modelInB = modelInB} {
        diff_.stages = stagesOf(a.model(modelInA), b.model(modelInB));
        diff_.unfollowed = inA_.unfollowed() + inB_.unfollowed();
        diff_.onlyInA = std::ssize(inA_.all()) - std::ssize(pairs_);
        diff_.onlyInB = std::ssize(inB_.all()) - std::ssize(align(inB_, inA_));
        measure(progress);
    }

    TraceDiff result() && {
        judgeNumbers();
        // A choice explains the other input that follows it, and different numbers explain a different choice.
        const bool isExplained = choice_.number < input_.number;
        const Earliest& early = !isExplained && input_.number <= numbers_.number ? input_ : numbers_;
        const Earliest& first = early.found ? early : choice_.found && !isTie_ ? choice_ : stop_;
        diff_.first = first.found;
        if (!first.found && isTie_) diff_.tie = choice_.found;
        if (!pairs_.empty()) noteTexts(first.found ? first.number : choice_.found ? choice_.number : 0);
        if (!diff_.first && diff_.compared == 0) {
            diff_.whyNot =
                inA_.all().empty()   ? "the first trace has no sequence that was recorded from its start"
                : inB_.all().empty() ? "the second trace has no sequence that was recorded from its start"
                : pairs_.empty()
                    ? "the traces have no sequences that begin the same way"
                    : "there is no position at which both traces have a layer's output, logits or a chosen token";
        }
        return std::move(diff_);
    }

private:
    struct Earliest {
        size_t number = SIZE_MAX;
        std::optional<Divergence> found;
    };

    std::pair<Side, Side> sidesOf(size_t number) const {
        const PointPair& pair = pairs_[number];
        return {{a_.record(pair.a->step), *pair.a, inA_}, {b_.record(pair.b->step), *pair.b, inB_}};
    }

    void take(Earliest& earliest, size_t number, Divergence::Kind kind, std::optional<int64_t> layer,
              const std::string& what) const {
        if (number >= earliest.number) return;
        const auto [a, b] = sidesOf(number);
        const bool isAfter = kind == Divergence::Kind::Choice || kind == Divergence::Kind::Stop;
        const int64_t position = inA_.nodeOf(a.point).position + (isAfter ? 1 : 0);
        const std::string message =
            fmt::format("The traces diverge at step {}, position {}{}{}: {}.", a.point.step, position,
                        describeOwner(*a.step, a.sequence()), layer ? fmt::format(", layer {}", *layer) : "", what);
        earliest = {number,
                    Divergence{kind, a.point.step, a.point.row, position, layer, message, a.where(), b.where()}};
    }

    void measure(const Progress& progress) {
        std::vector<size_t> order(pairs_.size());
        std::iota(order.begin(), order.end(), 0);
        // One step of A can have its counterparts all over B. This order reads B once for each stretch of A that is
        // kept.
        std::ranges::stable_sort(order, {}, [&](size_t number) {
            return std::pair(pairs_[number].a->step / (TraceReader::kRecordsKept / 2), pairs_[number].b->step);
        });
        diff_.positions.resize(pairs_.size());
        samples_.resize(pairs_.size());
        for (size_t done = 0; done < order.size(); ++done) {
            report(progress, static_cast<double>(done), static_cast<double>(order.size()));
            measurePair(order[done]);
        }
    }

    void measurePair(size_t number) {
        const auto [a, b] = sidesOf(number);
        const int64_t position = inA_.nodeOf(a.point).position;
        ComparedPosition& compared =
            diff_.positions[number] = {a.point.step, a.point.row, position, a.id(), b.id(), b.point.step};
        if (!pairs_[number].hasSameIds || (a.id() != b.id() && a.step->ids.shape.size() == b.step->ids.shape.size())) {
            const bool hasLayers = !a.step->layers.empty() && !b.step->layers.empty();
            return take(input_, number, Divergence::Kind::Input, hasLayers ? std::optional<int64_t>(0) : std::nullopt,
                        "they are fed different inputs there");
        }
        const Probes ofA = probesAt(*a.step, a.point.row, a.point.index);
        const Probes ofB = probesAt(*b.step, b.point.row, b.point.index);
        compared.distances = distancesAt(diff_.stages, ofA, ofB);
        compared.distances[0] = distanceOfRows(inA_.tree().embeddingOf(inA_.nodeOf(a.point)),
                                               inB_.tree().embeddingOf(inB_.nodeOf(b.point)));
        samples_[number] = {compared.distances, a.sequence().request.value_or(0) * a.step->rows + a.point.row, position,
                            a.sequence().past > 0 || b.sequence().past > 0};
        const auto layers = std::span(compared.distances).subspan(1, compared.distances.size() - 2);
        const bool hasLayers = !std::ranges::all_of(layers, [](float distance) { return std::isnan(distance); });
        const bool hasLogits = !std::isnan(compared.distances.back());
        const bool haveChosen = a.choice() != kNoToken && b.choice() != kNoToken;
        diff_.hasLayers |= hasLayers;
        diff_.hasLogits |= hasLogits;
        diff_.compared += hasLayers || hasLogits || haveChosen || a.step->failed ? 1 : 0;
        judgeFailure(number, a, b);
        if (haveChosen && a.choice() != b.choice() && number < choice_.number) {
            isTie_ = isNearTie(a, b);
            take(choice_, number, Divergence::Kind::Choice, std::nullopt,
                 fmt::format("{}a different token is chosen for it", hasLogits ? "the logits agree, but " : ""));
        }
        if (!haveChosen || a.choice() == b.choice()) judgeStop(number, a, b);
    }

    void judgeFailure(size_t number, const Side& a, const Side& b) {
        const auto& inA = a.step->error;
        const auto& inB = b.step->error;
        if (a.step->failed == b.step->failed && (!inA || !inB || inA->layer == inB->layer)) return;
        const auto& error = inA ? inA : inB;
        take(failure_, number, Divergence::Kind::Failure, error ? error->layer : std::nullopt,
             a.step->failed ? "the first trace fails there" : "the second trace fails there");
    }

    void judgeStop(size_t number, const Side& a, const Side& b) {
        const auto goesOn = [](const Points& points, const Side& side) {
            return points.after(side.point) != nullptr && side.choice() != kNoToken && !side.stopsOnPurpose();
        };
        const auto isAsked = [](const TraceReader& trace, const Side& side) {
            const auto id = side.sequence().request;
            return id && !trace.request(*id).value_or(Request{.inferred = true}).inferred;
        };
        const bool loopEnds = options_.expectsSameLength && inB_.after(b.point) == nullptr && b.hasLogits() &&
                              inB_.unfollowed() == 0 && isAsked(a_, a) && !isAsked(b_, b);
        if (a.stopsOnPurpose() && goesOn(inB_, b))
            take(stop_, number, Divergence::Kind::Stop, std::nullopt, "the first stops there, and the second goes on");
        if (goesOn(inA_, a) && (b.stopsOnPurpose() || loopEnds))
            take(stop_, number, Divergence::Kind::Stop, std::nullopt, "the second stops there, and the first goes on");
    }

    float noise() const {
        // A GPU may multiply float32 in TF32.
        constexpr float kOnGpu = 3e-4F;
        const ModelInfo& a = a_.model(diff_.modelInA);
        const ModelInfo& b = b_.model(diff_.modelInB);
        const float ofWeights = options_.weightError ? options_.weightError(diff_.modelInA, diff_.modelInB) : 0;
        return std::max(noiseOf(a.dtype, b.dtype, ofWeights), runsOnGpu(a) || runsOnGpu(b) ? kOnGpu : 0);
    }

    void judgeNumbers() {
        std::vector<size_t> numbers;
        std::vector<StageSample> samples;
        std::set<int64_t> spoiltRows;  // the engine's faults feed other tokens than their sequences hold
        for (size_t number = 0; number < pairs_.size(); ++number) {
            const int64_t row = pairs_[number].a->row;
            if (pairs_[number].hasSameIds && samples_[number].distances.empty()) spoiltRows.insert(row);
            if (spoiltRows.contains(row)) diff_.positions[number].distances.clear();
            if (diff_.positions[number].distances.empty()) continue;
            numbers.push_back(number);
            samples.push_back(samples_[number]);
        }
        std::vector<float> floors;
        for (const auto& [trace, model] : {std::pair(&a_, diff_.modelInA), {&b_, diff_.modelInB}}) {
            for (const Rounding& each : trace->attachments<Rounding>()) {
                if (trace->steps().numbers().contains(each.step) && trace->steps()[each.step].model == model)
                    raiseFloors(floors, diff_.stages, each, trace == &a_);
            }
        }
        diff_.errors = judgeStages(diff_.stages, samples, noise(), floors);
        if (const auto& wrong = diff_.errors.first) takeStage(*wrong, numbers);
        if (failure_.number < numbers_.number) numbers_ = failure_;
    }

    void takeStage(WrongStage wrong, std::span<const size_t> numbers) {
        const Stage& stage = diff_.stages[wrong.stage];
        for (size_t& sample : wrong.samples) sample = numbers[sample];
        const std::string figures = fmt::format("by {}, and rounding explains only {}", formatDistance(wrong.distance),
                                                formatDistance(wrong.limit));
        const std::string what = stage.kind == Stage::Kind::Input
                                     ? "the embedding rows that they are fed differ " + figures
                                 : stage.isInLayer() ? fmt::format("what {} adds differs {}", stage.name, figures)
                                 : diff_.hasLayers   ? "every layer agrees, but the logits differ " + figures
                                                     : "the logits differ, and no layer's output could be compared";
        take(numbers_, wrong.samples[0], Divergence::Kind::Numbers,
             stage.kind == Stage::Kind::Logits ? std::nullopt : std::optional(stage.layerInA), what);
        // Of the first step that is wrong, a position that is well off, though not the worst, which may be a freak.
        std::vector<size_t> shown = wrong.samples;
        std::erase_if(shown, [&](size_t number) { return pairs_[number].b->step != pairs_[wrong.samples[0]].b->step; });
        std::ranges::stable_sort(shown, std::greater(), [&](size_t at) { return samples_[at].distances[wrong.stage]; });
        const auto [a, b] = sidesOf(shown[std::isinf(wrong.distance) ? 0 : shown.size() / 5]);
        if (numbers_.found)
            std::tie(numbers_.found->inA, numbers_.found->inB, numbers_.found->stage) =
                std::tuple(a.where(), b.where(), wrong);
    }

    void noteTexts(size_t number) {
        const Point* a = pairs_[number].a;
        const Point* b = pairs_[number].b;
        diff_.prompts = {inA_.idsThrough(*a, true), inB_.idsThrough(*b, true)};
        diff_.sequences = {inA_.idsThrough(*a, false), inB_.idsThrough(*b, false)};
        const auto addLast = [](const TraceReader& trace, const Points& points, const Point* point, auto& ids) {
            while (points.after(*point) != nullptr) point = points.after(*point);
            if (const int64_t id = Side{trace.record(point->step), *point, points}.choice(); id != kNoToken)
                ids.push_back(id);
        };
        addLast(a_, inA_, a, diff_.sequences[0]);
        addLast(b_, inB_, b, diff_.sequences[1]);
        for (; a != nullptr && b != nullptr && inA_.nodeOf(*a).id == inB_.nodeOf(*b).id;
             a = inA_.after(*a), b = inB_.after(*b)) {
            const Side inA{a_.record(a->step), *a, inA_};
            const Side inB{b_.record(b->step), *b, inB_};
            if (inA.hasLogits() && inB.hasLogits()) diff_.predictions = {inA.prediction()->top, inB.prediction()->top};
            if (inA.hasLogits() && inB.hasLogits() && diff_.first && diff_.sequences[0] == diff_.sequences[1]) break;
        }
    }

    const TraceReader& a_;
    const TraceReader& b_;
    const DiffOptions& options_;
    Points inA_;
    Points inB_;
    std::vector<PointPair> pairs_;
    std::vector<StageSample> samples_;  // by pair
    TraceDiff diff_;
    Earliest input_;
    Earliest numbers_;
    Earliest failure_;
    Earliest choice_;
    Earliest stop_;
    bool isTie_ = false;
};

std::set<int64_t> modelsIn(const TraceReader& trace) {
    std::set<int64_t> models;
    for (const StepOutline& step : trace.steps()) {
        if (step.fed > 0) models.insert(step.model);
    }
    return models.empty() ? std::set<int64_t>{0} : models;
}

/// A program may have several, such as a draft model, and call them in another order.
std::vector<std::pair<int64_t, int64_t>> pairModels(const TraceReader& a, const TraceReader& b) {
    std::vector<std::pair<int64_t, int64_t>> pairs;
    std::set<int64_t> left = modelsIn(b);
    for (const bool needsSameDepth : {true, false}) {
        for (const int64_t own : pairs.empty() ? modelsIn(a) : std::set<int64_t>()) {
            const auto twin = std::ranges::find_if(left, [&](int64_t other) {
                return a.model(own).width == b.model(other).width &&
                       (!needsSameDepth || a.model(own).layers.size() == b.model(other).layers.size());
            });
            if (twin == left.end()) continue;
            pairs.emplace_back(own, *twin);
            left.erase(twin);
        }
    }
    return pairs;
}

}  // namespace

std::string describeOutcome(const TraceDiff& comparison, const std::string& agreement, bool mayLackSteps) {
    if (comparison.first) return comparison.first->message;
    if (!comparison.whyNot.empty()) return fmt::format("Nothing could be compared: {}.", comparison.whyNot);
    return fmt::format("{} over {}{}.", agreement, countOf(comparison.compared, "position"),
                       !comparison.isWhole()                           ? ", but some positions were not compared"
                       : comparison.hasLayers && !comparison.hasLogits ? ", but their logits were not compared"
                       : mayLackSteps                                  ? ", which may be only a part of the run"
                                                                       : "");
}

std::vector<std::string> describeUncompared(const TraceDiff& comparison) {
    std::vector<std::string> lines;
    if (!comparison.whyNot.empty()) return lines;
    if (const auto& tie = comparison.tie) {
        lines.push_back(fmt::format(
            "Not compared: position {} and later. Two tokens are nearly tied there, and rounding chose between them.",
            tie->position.value_or(0)));
    }
    const auto add = [&](int64_t count, const char* why) {
        if (count > 0) lines.push_back(fmt::format("Not compared: {} {}.", countOf(count, "position"), why));
    };
    add(comparison.onlyInA, "that the second trace does not reach");
    add(comparison.onlyInB, "that the first trace does not reach");
    add(comparison.unfollowed, "whose earlier context is not in the trace");
    if (comparison.compared == 0) return lines;
    if (!comparison.hasLayers) lines.emplace_back("Not compared: the layers' outputs, which one of the traces lacks.");
    if (!comparison.hasLogits) lines.emplace_back("Not compared: the logits, which one of the traces lacks.");
    return lines;
}

TraceDiff compareTraces(const TraceReader& a, const TraceReader& b, const Progress& progress,
                        const DiffOptions& options) {
    std::optional<TraceDiff> all;
    for (const auto& [inA, inB] : pairModels(a, b)) {
        TraceDiff one = ModelDiff(a, b, inA, inB, options, progress).result();
        if (one.first) return one;
        if (!all || all->compared == 0) {
            all = std::move(one);
        } else {
            all->compared += one.compared;
            all->onlyInA += one.onlyInA;
            all->onlyInB += one.onlyInB;
            all->unfollowed += one.unfollowed;
        }
    }
    if (all) return *all;
    const auto describe = [](const ModelInfo& model) {
        return fmt::format("{} layers of width {}", model.layers.size(), model.width);
    };
    throw InputError(b.path(), fmt::format("its model has {}, and that of {} has {}", describe(b.model()),
                                           a.path().string(), describe(a.model())));
}

}  // namespace genscope
