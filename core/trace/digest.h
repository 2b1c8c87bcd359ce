#pragma once

#include "core/base/shape.h"

namespace genscope {

/// See kernels/summaries.h. All zeros digest to 0.
enum class Digest : std::uint64_t {};
std::string formatDigest(Digest digest);

}  // namespace genscope
