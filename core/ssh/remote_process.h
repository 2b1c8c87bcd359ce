#pragma once

#include "core/ssh/link.h"

namespace genscope::ssh {

/// A child of the relay. Its streams are joined to the launch's console, or else to this process's own.
std::unique_ptr<Process> startThere(const std::shared_ptr<Link>& link, const Launch& launch);

}  // namespace genscope::ssh
