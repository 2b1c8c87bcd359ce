#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/trace/reader.h"

namespace genscope {

struct Finding {
    std::string rule;
    std::string severity;
    int64_t step = 0;
    std::optional<int64_t> layer;
    std::string message;
};

/// What the rules find in one step. The one rule is `step-failed`.
std::vector<Finding> checkStep(const StepRecord& record);

std::vector<Finding> checkTrace(const TraceReader& trace);

}  // namespace genscope
