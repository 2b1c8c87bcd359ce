#include "core/compare/diff.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/probes.h"
#include "core/sequences/sequence_tree.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

/// One computation of one position.
struct Point {
    int64_t step;
    int64_t row;
    int64_t index;
    int64_t position;
    std::uint64_t hash;
    bool isServed;  // beside other requests, so that its place says nothing of whose it is
};

std::vector<Point> pointsOf(const TraceReader& trace, int64_t& unfollowed, const Progress& progress) {
    if (trace.session().redacted) throw InputError(trace.path(), "the trace is redacted, so it has nothing to compare");
    if (trace.steps().empty()) throw InputError(trace.path(), "the trace has no steps");
    SequenceTree tree(trace);
    std::vector<Point> points;
    for (const StepOutline& outline : trace.steps()) {
        report(progress, static_cast<double>(outline.step), static_cast<double>(trace.steps().size()));
        const auto record = trace.recordOrStandIn(outline.step);
        const StepRecord& step = *record;
        const std::vector<int64_t> places = tree.add(record);
        for (int64_t index = 0; index < step.fed && !places.empty(); ++index) {
            for (int64_t row = 0; row < step.rows; ++row) {
                const int64_t node = places[row * step.fed + index];
                const Origin origin = step.originAt(row, index);
                unfollowed +=
                    node == SequenceTree::kNone && origin != Origin::Padding && origin != Origin::Filler ? 1 : 0;
                if (node == SequenceTree::kNone) continue;
                points.push_back(
                    {step.step, row, index, tree.nodes()[node].position, tree.nodes()[node].hash, step.isServed});
            }
        }
    }
    return points;
}

/// Finds where B computed what a point of A did: the same content if it can, or else the same place.
class Counterparts {
public:
    explicit Counterparts(const std::vector<Point>& points) {
        for (const Point& point : points) {
            byRowAndContent_[{point.row, point.hash}].points.push_back(&point);
            byContent_.try_emplace(point.hash, &point);
            if (!point.isServed) byPlace_.try_emplace({point.row, point.position}, &point);
        }
    }

    /// A position that both compute several times is matched time for time.
    const Point* of(const Point& point) {
        if (const auto same = byRowAndContent_.find({point.row, point.hash}); same != byRowAndContent_.end()) {
            Times& times = same->second;
            return times.points[std::min(times.used++, times.points.size() - 1)];
        }
        if (const auto same = byContent_.find(point.hash); same != byContent_.end()) return same->second;
        const auto there = byPlace_.find({point.row, point.position});
        return there == byPlace_.end() || point.isServed ? nullptr : there->second;
    }

private:
    struct Times {
        std::vector<const Point*> points;
        size_t used = 0;
    };

    std::map<std::pair<int64_t, std::uint64_t>, Times> byRowAndContent_;
    std::map<std::uint64_t, const Point*> byContent_;
    std::map<std::pair<int64_t, int64_t>, const Point*> byPlace_;
};

struct Pair {
    size_t number;  // in the order of A
    const Point* a;
    const Point* b;
};

struct Earliest {
    size_t number = SIZE_MAX;
    std::optional<Divergence> divergence;

    void take(size_t at, std::optional<Divergence> found) {
        if (found) *this = {at, std::move(found)};
    }
};

struct Side {
    const StepRecord& step;
    const Point& point;

    Probes probes() const { return probesAt(step, point.row, point.index); }
    int64_t id() const { return step.idAt(point.row, point.index); }
    const SequenceRecord& sequence() const { return step.sequenceAt(point.row, point.index); }
    const RowRecord* prediction() const {
        const RowRecord* outcome = step.outcomeOf(sequence());
        return outcome != nullptr && outcome->choiceIndex == point.index ? outcome : nullptr;
    }
    bool hasLogits() const { return prediction() != nullptr && !prediction()->top.ids.empty(); }
    int64_t choice() const { return prediction() != nullptr ? step.chosenFor(sequence()) : kNoToken; }
};

std::optional<Divergence> judge(const Side& a, const Side& b, const Comparison& values, bool hasLayers) {
    const auto at = [&](std::optional<int64_t> layer, const std::string& what) {
        return Divergence{
            a.step.step,
            a.point.row,
            a.point.position,
            layer,
            b.step.step,
            fmt::format("The traces diverge at step {}, position {}{}{}: {}.", a.step.step, a.point.position,
                        describeOwner(a.step, a.sequence()), layer ? fmt::format(", layer {}", *layer) : "", what)};
    };
    constexpr const char* kOtherInput = "they are fed different inputs there";
    if (values.layer && a.id() != b.id()) return at(values.layer, kOtherInput);
    if (values.layer) {
        return at(values.layer, fmt::format("its output differs by {}, and rounding explains only {}",
                                            formatDistance(values.distance), formatDistance(values.tolerance)));
    }
    if (a.id() != b.id() && a.id() != kNoToken && b.id() != kNoToken) return at(std::nullopt, kOtherInput);
    const auto& errorInA = a.step.error;
    const auto& errorInB = b.step.error;
    if (a.step.failed != b.step.failed || (errorInA && errorInB && errorInA->layer != errorInB->layer)) {
        const auto& error = errorInA ? errorInA : errorInB;
        return at(error ? error->layer : std::nullopt,
                  a.step.failed ? "the first trace fails there" : "the second trace fails there");
    }
    if (!values.differs()) return std::nullopt;
    return at(std::nullopt, hasLayers ? "every layer agrees, but the logits do not"
                                      : "the logits differ, and no layer's output could be compared");
}

/// The last token is never fed, so only its choice can show a difference.
std::optional<Divergence> judgeChoice(const Side& a, const Side& b) {
    if (a.choice() == kNoToken || b.choice() == kNoToken || a.choice() == b.choice()) return std::nullopt;
    return Divergence{
        a.step.step,
        a.point.row,
        a.point.position + 1,
        std::nullopt,
        b.step.step,
        fmt::format("The traces diverge at step {}: {}a different token is chosen for position {}.", a.step.step,
                    a.hasLogits() && b.hasLogits() ? "the logits agree, but " : "", a.point.position + 1)};
}

/// That of the coarser dtype, with any floor that was measured in it.
Tolerance toleranceBetween(const TraceReader& a, const TraceReader& b) {
    const std::string dtype = std::max(a.model().dtype, b.model().dtype,
                                       [](const auto& x, const auto& y) { return toleranceOf(x) < toleranceOf(y); });
    Tolerance tolerance(dtype);
    for (const TraceReader* trace : {&a, &b}) {
        if (trace->model().dtype != dtype) continue;
        for (const Rounding& rounding : trace->attachments<Rounding>()) tolerance.widen(rounding);
    }
    return tolerance;
}

}  // namespace

std::string describeOutcome(const TraceDiff& comparison, const std::string& agreement, bool mayLackSteps) {
    if (comparison.first) return comparison.first->message;
    if (!comparison.whyNot.empty()) return fmt::format("Nothing could be compared: {}.", comparison.whyNot);
    return fmt::format("{} over {}{}.", agreement, countOf(comparison.compared(), "position"),
                       !comparison.isWhole() ? ", but some positions were not compared"
                       : mayLackSteps        ? ", which may be only a part of the run"
                                             : "");
}

std::vector<std::string> describeUncompared(const TraceDiff& comparison) {
    std::vector<std::string> lines;
    if (!comparison.whyNot.empty()) return lines;
    const auto add = [&](int64_t count, const char* why) {
        if (count > 0) lines.push_back(fmt::format("Not compared: {} {}.", countOf(count, "position"), why));
    };
    add(comparison.onlyInA, "that the second trace does not reach");
    add(comparison.onlyInB, "that the first trace does not reach");
    add(comparison.unfollowed, "whose earlier context is not in the trace");
    if (!comparison.hasLayers) lines.emplace_back("Not compared: the layers' outputs, which one of the traces lacks.");
    if (!comparison.hasLogits) lines.emplace_back("Not compared: the logits, which one of the traces lacks.");
    return lines;
}

TraceDiff compareTraces(const TraceReader& a, const TraceReader& b, const Progress& progress) {
    const auto describe = [](const ModelInfo& model) {
        return fmt::format("{} layers of width {}", model.layers.size(), model.width);
    };
    if (describe(a.model()) != describe(b.model())) {
        throw InputError(b.path(), fmt::format("its model has {}, and that of {} has {}", describe(b.model()),
                                               a.path().string(), describe(a.model())));
    }
    const Tolerance tolerance = toleranceBetween(a, b);
    TraceDiff comparison;
    for (int64_t layer = 0; layer < std::ssize(a.model().layers); ++layer)
        comparison.tolerances.push_back(tolerance.at(layer));
    const std::vector<Point> pointsOfA = pointsOf(a, comparison.unfollowed, progress);
    const std::vector<Point> pointsOfB = pointsOf(b, comparison.unfollowed, progress);
    Counterparts counterparts(pointsOfB);
    Counterparts reverse(pointsOfA);
    comparison.onlyInB =
        std::ranges::count_if(pointsOfB, [&](const Point& point) { return reverse.of(point) == nullptr; });
    std::vector<Pair> pairs;
    for (const Point& point : pointsOfA) {
        if (const Point* twin = counterparts.of(point)) pairs.push_back({pairs.size(), &point, twin});
    }
    comparison.onlyInA = std::ssize(pointsOfA) - std::ssize(pairs);
    // One step of A can have its counterparts all over B. This order reads B once for each stretch of A that is kept.
    std::ranges::stable_sort(pairs, {}, [](const Pair& pair) {
        return std::pair(pair.a->step / (TraceReader::kRecordsKept / 2), pair.b->step);
    });
    comparison.positions.resize(pairs.size());
    Earliest inNumbers;
    Earliest inChoice;
    for (size_t done = 0; done < pairs.size(); ++done) {
        report(progress, static_cast<double>(done), static_cast<double>(pairs.size()));
        const auto [number, point, twin] = pairs[done];
        const auto recordOfA = a.record(point->step);
        const auto recordOfB = b.record(twin->step);
        const Side inA{*recordOfA, *point};
        const Side inB{*recordOfB, *twin};
        Distances distances = distancesBetween(inA.probes(), inB.probes());
        const Comparison values = compare(distances, tolerance);
        const bool haveChosen = inA.choice() != kNoToken && inB.choice() != kNoToken;
        comparison.hasLayers |= !distances.layers.empty();
        comparison.hasLogits |= distances.logits.has_value();
        comparison.blind += values.agreement == Agreement::NotComparable && !haveChosen && !inA.step.failed ? 1 : 0;
        if (number < inNumbers.number) inNumbers.take(number, judge(inA, inB, values, !distances.layers.empty()));
        if (number < inChoice.number) inChoice.take(number, judgeChoice(inA, inB));
        comparison.positions[number] = {
            point->step, point->row, point->position, inA.id(), inB.id(), twin->step, std::move(distances.layers)};
    }
    comparison.first = inNumbers.divergence ? inNumbers.divergence : inChoice.divergence;
    if (!comparison.first && comparison.compared() == 0) {
        comparison.whyNot =
            pointsOfA.empty()   ? "the first trace has no sequence that was recorded from its start"
            : pointsOfB.empty() ? "the second trace has no sequence that was recorded from its start"
            : pairs.empty()
                ? "the traces have no sequences that begin the same way"
                : "there is no position at which both traces have a layer's output, logits or a chosen token";
    }
    return comparison;
}

}  // namespace genscope
