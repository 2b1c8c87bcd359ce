#pragma once

#include "core/trace/records.h"

namespace genscope::ui {

/// One line of the Inspector. Inputs that differ only in the layer that took them share it.
struct InputLine {
    std::optional<size_t> index;  // of the first among the step's inputs; none if it is no longer given
    InputRecord input;
    Runs layers;  // empty if only the model itself took it
    std::string change;
};

/// With how each differs from the one that stood in its place in the step `before`, if that is at hand.
std::vector<InputLine> inputSheet(const StepRecord& step, const StepRecord* before);

}  // namespace genscope::ui
