#pragma once

#include "core/engine/generate/loop.h"

namespace genscope {

/// Ways back to steps that the loop has passed through. Keys and values are simply cropped, so a checkpoint holds only
/// what cannot be: recurrent states and rings. When they outgrow the budget, every other one goes.
class Checkpoints {
public:
    explicit Checkpoints(int64_t budgetBytes) : budget_(budgetBytes) {}

    /// Told of each step once it has taken effect.
    void noteStep(const Loop& loop, const StepRecord& step);

    /// Puts the loop at the latest checkpoint among `steps`, or else at the start.
    void rewind(Loop& loop, std::span<const StepOutline> steps);

    int64_t bytes() const;

private:
    struct Checkpoint {
        int64_t branch;
        int64_t step;
        Loop::State state;
        std::optional<Cache::Snapshot> cache;
    };

    /// They all rely on the keys that the cache holds.
    void dropIfStale(const Loop& loop);

    int64_t budget_;
    int64_t interval_ = 1;
    int64_t lastSize_ = 0;
    std::vector<Checkpoint> kept_;
};

}  // namespace genscope
