#pragma once

#include "core/trace/reader.h"

/// The traces that the processes of one distributed run wrote.
namespace genscope {

using Ranks = std::vector<std::shared_ptr<TraceReader>>;

/// The `rank-agreement` rule, for the ranks of one group. It adds to a verdict that has been made of the rest.
void judgeRanks(const Ranks& ranks, Verdict& verdict);

/// Why a verdict without that rank is incomplete.
std::string describeMissingRank(int64_t rank);

}  // namespace genscope
