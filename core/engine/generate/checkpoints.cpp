#include "core/engine/generate/checkpoints.h"

namespace genscope {
namespace {

/// Each holds a copy of the sequence too.
constexpr size_t kMostKept = 32;

}  // namespace

int64_t Checkpoints::bytes() const {
    int64_t total = 0;
    for (const Checkpoint& checkpoint : kept_) total += checkpoint.cache ? checkpoint.cache->bytes : 0;
    return total;
}

void Checkpoints::dropIfStale(const Loop& loop) {
    if (kept_.empty() || !kept_.back().cache) return;
    const Checkpoint& latest = kept_.back();
    if (latest.state.cacheNumber != loop.state().cacheNumber || !loop.cache().keepsSlotsOf(*latest.cache))
        kept_.clear();
}

void Checkpoints::noteStep(const Loop& loop, const StepRecord& step) {
    dropIfStale(loop);
    if (step.failed || budget_ <= 0 || lastSize_ > budget_) return;

    // The first is always worth keeping, as it spares the prefill.
    const auto isDue = [&](int64_t number) { return kept_.empty() || (number - kept_.front().step) % interval_ == 0; };
    while (isDue(step.step) && kept_.size() > 1 && (kept_.size() >= kMostKept || bytes() + lastSize_ > budget_)) {
        interval_ *= 2;
        const int64_t first = kept_.front().step;
        std::erase_if(kept_, [&](const Checkpoint& checkpoint) { return (checkpoint.step - first) % interval_ != 0; });
    }
    if (!isDue(step.step) || bytes() + lastSize_ > budget_) return;
    Checkpoint checkpoint{step.branch, step.step, loop.state()};
    try {
        if (loop.cache().kind() != CacheKind::None) lastSize_ = checkpoint.cache.emplace(loop.cache().snapshot()).bytes;
    } catch (const std::exception&) {
        return;  // no room for it; going back will take longer, and nothing is lost
    }
    if (bytes() + lastSize_ <= budget_) kept_.push_back(std::move(checkpoint));
}

void Checkpoints::rewind(Loop& loop, std::span<const StepOutline> steps) {
    // The keys of later ones are about to be overwritten.
    std::erase_if(kept_, [&](const Checkpoint& checkpoint) {
        return checkpoint.step >= std::ssize(steps) || steps[checkpoint.step].branch != checkpoint.branch;
    });
    dropIfStale(loop);
    if (kept_.empty()) {
        interval_ = 1;
        loop.restore({}, nullptr);
        return;
    }
    const Checkpoint& latest = kept_.back();
    loop.restore(latest.state, latest.cache ? &*latest.cache : nullptr);
}

}  // namespace genscope
