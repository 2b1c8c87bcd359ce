#include "core/compare/alignment.h"

#include <algorithm>
#include <unordered_set>

namespace genscope {

Points::Points(const TraceReader& trace, int64_t model, const Progress& progress, bool takesAll)
    : tree_(trace, takesAll) {
    if (trace.session().redacted) throw InputError(trace.path(), "the trace is redacted, so it has nothing to compare");
    if (trace.steps().empty()) throw InputError(trace.path(), "the trace has no steps");
    for (const StepOutline& outline : trace.steps()) {
        report(progress, static_cast<double>(outline.step), static_cast<double>(trace.steps().size()));
        const auto record = trace.recordOrStandIn(outline.step);
        const StepRecord& step = *record;
        const std::vector<int64_t> places = tree_.add(record);
        for (int64_t index = 0; index < step.fed && !places.empty() && step.model == model; ++index) {
            for (int64_t row = 0; row < step.rows; ++row) {
                const int64_t node = places[row * step.fed + index];
                const Origin origin = step.originAt(row, index);
                if (node == SequenceTree::kNone) {
                    unfollowed_ += origin != Origin::Padding && origin != Origin::Filler ? 1 : 0;
                    continue;
                }
                firstChild_.try_emplace(tree_.nodes()[node].parent, points_.size());
                points_.push_back({step.step, row, index, node, origin, step.isServed});
            }
        }
    }
}

const Point* Points::after(const Point& point) const {
    const auto child = firstChild_.find(point.node);
    return child == firstChild_.end() ? nullptr : &points_[child->second];
}

std::vector<int64_t> Points::idsThrough(const Point& point, bool onlyPrompt) const {
    std::vector<int64_t> ids;
    for (const int64_t node : tree_.pathTo(point.node)) ids.push_back(tree_.nodes()[node].id);
    for (const Point* next = after(point); next != nullptr && (!onlyPrompt || next->origin != Origin::Generated);
         next = after(*next))
        ids.push_back(nodeOf(*next).id);
    return ids;
}

std::vector<PointPair> align(const Points& a, const Points& b) {
    struct Times {
        std::vector<const Point*> points;
        size_t used = 0;
    };
    std::unordered_set<std::uint64_t> inA;
    for (const Point& point : a.all()) inA.insert(a.nodeOf(point).idsHash);
    std::map<std::pair<int64_t, std::uint64_t>, Times> byRowAndContent;
    std::unordered_map<std::uint64_t, const Point*> byContent;
    std::map<std::pair<int64_t, int64_t>, const Point*> byPlace;
    for (const Point& point : b.all()) {
        const SequenceTree::Node& node = b.nodeOf(point);
        for (const std::uint64_t hash : {node.hash, node.idsHash}) {
            byRowAndContent[{point.row, hash}].points.push_back(&point);
            byContent.try_emplace(hash, &point);
        }
        if (!point.isServed && !inA.contains(node.idsHash)) byPlace.try_emplace({point.row, node.position}, &point);
    }
    const auto sameAs = [&](const Point& point, std::uint64_t hash) -> const Point* {
        // A position that both compute several times is matched time for time.
        if (const auto same = byRowAndContent.find({point.row, hash}); same != byRowAndContent.end()) {
            Times& times = same->second;
            return times.points[std::min(times.used++, times.points.size() - 1)];
        }
        const auto same = byContent.find(hash);
        return same == byContent.end() ? nullptr : same->second;
    };
    std::vector<PointPair> pairs;
    for (const Point& point : a.all()) {
        const SequenceTree::Node& node = a.nodeOf(point);
        const Point* same = sameAs(point, node.hash);
        if (same == nullptr) same = sameAs(point, node.idsHash);
        const auto there = byPlace.find({point.row, node.position});
        if (same != nullptr) {
            pairs.push_back({&point, same, true});
        } else if (there != byPlace.end() && !point.isServed) {
            pairs.push_back({&point, there->second, false});
        }
    }
    return pairs;
}

}  // namespace genscope
