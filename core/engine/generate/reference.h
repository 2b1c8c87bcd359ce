#pragma once

#include <chrono>

#include "core/engine/generate/loaded_model.h"
#include "core/trace/reader.h"

namespace genscope {

/// Feeds each of the trace's sequences through `model` in one cache-free pass, and measures every step against that.
std::vector<ReferenceGap> measureAgainstReference(const TraceReader& trace,
                                                  const std::shared_ptr<const LoadedModel>& model,
                                                  const std::shared_ptr<const LoadedModel>& precise = nullptr,
                                                  const Progress& progress = {});

/// What the engine may spend on holding its own runs to the reference: a quarter of its time, and at least two seconds.
class ReferenceBudget {
public:
    using Clock = std::chrono::steady_clock;

    explicit ReferenceBudget(bool isTimed) : isTimed_(isTimed) {}

    /// The gaps of the trace's steps from `first` on, as far as there is time and memory.
    std::vector<ReferenceGap> measure(const TraceReader& trace, const std::shared_ptr<const LoadedModel>& model,
                                      int64_t first, const Progress& progress);
    /// For the time that the engine's own steps take.
    void earn(Clock::duration time) { earned_ += time; }

private:
    bool isTimed_;
    Clock::duration earned_{};
    Clock::duration spent_{};
};

}  // namespace genscope
