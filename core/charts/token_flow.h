#pragma once

#include "core/charts/run_index.h"

namespace genscope {

/// One token or embedding row in the strip.
struct Chip {
    enum class Status : std::uint8_t {
        Fed,
        Next,     // chosen, and waiting for the next step
        Dropped,  // chosen and never fed, or cropped from the cache
    };

    int64_t step = 0;
    int64_t slot = 0;
    int64_t id = kNoToken;
    int64_t embeddingRow = 0;  // counted within its step
    Origin origin = Origin::Unknown;
    Status status = Status::Fed;
};

/// One row of one sequence.
struct Paragraph {
    int64_t model = 0;
    int64_t row = 0;
    std::vector<Chip> chips;
};

/// What was fed and chosen, in reading order. What a step feeds again from an empty cache is not repeated.
class TokenFlow {
public:
    void add(const StepOutline& step, const RunIndex& runIndex);

    const std::vector<Paragraph>& paragraphs() const { return paragraphs_; }
    int64_t stepsAdded() const { return stepsAdded_; }

private:
    struct Open {
        size_t paragraph = 0;
        int64_t firstSlot = 0;
        std::vector<size_t> bySlot;  // indices of chips
    };

    void reorder(int64_t model, std::span<const RowPart> parts);
    void addPart(const StepOutline& step, const RowPart& part);

    std::vector<Paragraph> paragraphs_;
    std::map<std::pair<int64_t, int64_t>, Open> open_;  // by model and row, or by sequence in a flattened row
    int64_t stepsAdded_ = 0;
    bool hasOnlyFailed_ = false;
};

}  // namespace genscope
