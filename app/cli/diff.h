#pragma once

#include "core/compare/explanation.h"

namespace genscope::cli {

/// Gives the exit status. `agreement` opens the sentence for two that agree.
int printExplanation(const Explanation& explanation, const std::string& agreement, bool json);

}  // namespace genscope::cli
