#pragma once

#include <span>

#include "core/base/shape.h"

namespace genscope {

/// The share that one query gives each of the `seen` keys. The other entries of `weights` are left as they are.
void weighKeys(std::span<const float> query, std::span<const float> keys, const Runs& seen, double scale,
               std::span<float> weights);

}  // namespace genscope
