#pragma once

#include "core/check/rule.h"

namespace genscope {

/// The finding for what the step has misread in that way from a paged cache, if it has.
Outcome misread(const Evidence& seen, Misread::Kind kind);

}  // namespace genscope
