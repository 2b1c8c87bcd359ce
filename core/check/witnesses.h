#pragma once

#include "core/check/rule.h"

namespace genscope {

/// Has each testimony judged by its rule, and lists the witnesses that were heard and those that could not be.
void hearWitnesses(const TraceReader& trace, Verdict& verdict);

/// The rules that judge only testimony, and got none.
std::vector<std::string> rulesWithoutWitness(const Verdict& verdict);

}  // namespace genscope
