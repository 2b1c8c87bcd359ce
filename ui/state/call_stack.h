#pragma once

#include "core/charts/moment.h"

/// Frames, the innermost first, with their variables.
namespace genscope::ui {

/// Those of the modules that the part lies in, at the lines that lead to it, and then those that called the model.
std::shared_ptr<const StepItems> stackAround(const StepItems& inside, const std::string& part);

/// A recording keeps only the frames that an exception passed through.
std::shared_ptr<const StepItems> recordedStack(const Moment& moment);

}  // namespace genscope::ui
