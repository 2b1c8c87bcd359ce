#pragma once

#include <unordered_map>

#include "core/base/progress.h"
#include "core/sequences/sequence_tree.h"

/// Pairs the positions of two traces by their content, so that chunking, cache, padding and placement do not count.
namespace genscope {

/// One computation of one position.
struct Point {
    int64_t step;
    int64_t row;
    int64_t index;
    int64_t node;
    Origin origin;
    bool isServed;  // beside other requests, so that its place says nothing of whose it is
};

/// All the positions that one model of a trace computed.
class Points {
public:
    /// Throws `InputError` if the trace is redacted or empty. `takesAll` is the tree's.
    Points(const TraceReader& trace, int64_t model, const Progress& progress, bool takesAll = true);

    const std::vector<Point>& all() const { return points_; }
    const SequenceTree& tree() const { return tree_; }
    const SequenceTree::Node& nodeOf(const Point& point) const { return tree_.nodes()[point.node]; }
    /// Positions whose past the trace does not hold.
    int64_t unfollowed() const { return unfollowed_; }
    /// The first that was computed after it in its sequence, or null.
    const Point* after(const Point& point) const;
    /// The ids of its whole sequence. Where that forks, it takes the first way.
    std::vector<int64_t> idsThrough(const Point& point, bool onlyPrompt) const;

private:
    SequenceTree tree_;
    std::vector<Point> points_;
    std::unordered_map<int64_t, size_t> firstChild_;  // by node
    int64_t unfollowed_ = 0;
};

struct PointPair {
    const Point* a;
    const Point* b;
    bool hasSameIds;  // up to and including this position. Otherwise the two only lie in the same place
};

/// In the order of `a`, without those of its points that have no counterpart.
std::vector<PointPair> align(const Points& a, const Points& b);

}  // namespace genscope
