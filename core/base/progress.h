#pragma once

#include <functional>

namespace genscope {

/// Told how much of a long job is done, from 0 to 1. It may throw `Cancelled`, and may be empty.
using Progress = std::function<void(double)>;

inline void report(const Progress& progress, double done, double total) {
    if (progress) progress(total > 0 ? done / total : 0);
}

}  // namespace genscope
