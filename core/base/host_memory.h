#pragma once

#include <cstdint>

namespace genscope {

/// The bytes that this process could still take without swapping; the largest number if that is not known.
std::int64_t availableHostMemory();

}  // namespace genscope
