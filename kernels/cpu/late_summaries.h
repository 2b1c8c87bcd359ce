#pragma once

#include "kernels/summaries.h"

namespace genscope::kernels::cpu {

/// `summarize`, as a chore of the pool: a recurrent state is large, and a step leaves the threads many short waits.
class LateSummaries {
public:
    LateSummaries() = default;
    ~LateSummaries() { finish(); }
    LateSummaries(const LateSummaries&) = delete;
    LateSummaries& operator=(const LateSummaries&) = delete;

    /// The values must stay as they are until `finish`, or the next `start`, which finishes this one first.
    void start(const SummaryJob& job, Summary* summaries);
    void finish();

private:
    SummaryJob job_{};
    Summary* summaries_ = nullptr;  // null unless a chore is under way
};

}  // namespace genscope::kernels::cpu
