#pragma once

#include "core/target/child.h"
#include "core/target/target.h"

namespace genscope {

/// A child that speaks a target's protocol. `load` holds the fields of its first question.
std::shared_ptr<Target> startTarget(const HostPointer& host, const Launch& launch, Message load,
                                    const Progress& progress);

}  // namespace genscope
