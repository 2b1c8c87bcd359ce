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

struct Comparison {
    std::optional<Divergence> first;
    std::vector<ComparedPosition> positions;
    float tolerance = 0;
    int64_t onlyInA = 0;  // positions that B does not reach
};

/// Aligns two traces by position in the sequence, so that chunking, cache, padding and placement do not count.
/// Throws `InputError` if they cannot be compared.
Comparison compareTraces(const TraceReader& a, const TraceReader& b, const Progress& progress = {});

}  // namespace genscope
