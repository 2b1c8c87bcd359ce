#pragma once

#include "core/base/progress.h"
#include "core/trace/reader.h"

namespace genscope {

struct Divergence {
    int64_t step = 0;  // as A counts them
    int64_t row = 0;
    std::optional<int64_t> position;
    std::optional<int64_t> layer;
    std::optional<int64_t> stepInB;
    std::string message;
};

/// One position of A beside its counterpart in B.
struct ComparedPosition {
    int64_t step = 0;
    int64_t row = 0;
    int64_t position = 0;
    int64_t idInA = kNoToken;
    int64_t idInB = kNoToken;
    int64_t stepInB = 0;
    std::vector<float> distances;  // by layer
};

struct TraceDiff {
    std::optional<Divergence> first;
    std::vector<ComparedPosition> positions;
    std::vector<float> tolerances;  // by layer
    int64_t onlyInA = 0;            // positions that B does not reach
    int64_t onlyInB = 0;
    int64_t unfollowed = 0;  // in either, positions whose past the trace does not hold
    int64_t blind = 0;       // positions of both, at which they hold no figure of the same kind
    bool hasLayers = false;  // whether any layer's output was compared
    bool hasLogits = false;
    std::string whyNot;  // nothing at all could be compared, for this reason

    int64_t compared() const { return std::ssize(positions) - blind; }
    bool isWhole() const { return onlyInA == 0 && onlyInB == 0 && unfollowed == 0 && whyNot.empty(); }
};

/// Where they part, or that `agreement` holds and over how much, or why nothing could be compared.
std::string describeOutcome(const TraceDiff& comparison, const std::string& agreement, bool mayLackSteps);

/// A sentence for each kind of position or figure that was left out.
std::vector<std::string> describeUncompared(const TraceDiff& comparison);

/// Aligns two traces by position in the sequence, so that chunking, cache, padding and placement do not count.
/// Throws `InputError` if one is redacted or empty, or their models have other shapes.
TraceDiff compareTraces(const TraceReader& a, const TraceReader& b, const Progress& progress = {});

}  // namespace genscope
