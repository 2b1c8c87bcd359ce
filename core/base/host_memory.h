#pragma once

#include <cstdint>
#include <filesystem>

namespace genscope {

/// The bytes that this process could still take without swapping or passing a container's limit; the largest number if
/// that is not known. `root` holds the folders proc and sys.
std::int64_t availableHostMemory(const std::filesystem::path& root = "/");

}  // namespace genscope
