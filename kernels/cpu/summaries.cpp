#include "kernels/summaries.h"

namespace genscope::kernels::cpu {

void summarize(const SummaryJob& job, Summary* summaries) {
    for (std::int64_t vector = 0; vector < job.vectors; ++vector) summaries[vector] = summarizeLane(job, vector, 0, 1);
}

}  // namespace genscope::kernels::cpu
