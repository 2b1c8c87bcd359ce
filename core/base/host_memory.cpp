#include "core/base/host_memory.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace genscope {
namespace {

using std::filesystem::path;

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

/// Where one version of Linux's control groups keeps its figures.
struct Cgroups {
    const char* marker;  // what stands before the group's name in /proc/self/cgroup
    const char* mount;
    const char* limit;
    const char* usage;
    std::array<const char*, 2> fileCache;  // keys of memory.stat
};

constexpr std::array<Cgroups, 2> kCgroups{{
    {"::/", "sys/fs/cgroup", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {":memory:/",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
}};

/// The number that follows the word `key`, or without a key the one that the file starts with.
std::optional<std::int64_t> numberIn(const path& file, std::string_view key = "") {
    std::ifstream stream(file);
    for (std::string word; word != key && stream;) stream >> word;
    std::int64_t number = 0;
    return stream >> number ? std::optional(number) : std::nullopt;
}

/// Cached files count as free, as they do in MemAvailable: the kernel drops them before it kills anything.
std::int64_t roomIn(const path& group, const Cgroups& version) {
    // For no limit, version 2 says "max", and version 1 nearly the largest number.
    const std::int64_t limit = numberIn(group / version.limit).value_or(kUnlimited);
    if (limit > kUnlimited / 2) return kUnlimited;
    std::int64_t used = numberIn(group / version.usage).value_or(0);
    for (const char* key : version.fileCache) used -= numberIn(group / "memory.stat", key).value_or(0);
    return limit - std::clamp<std::int64_t>(used, 0, limit);
}

}  // namespace

std::int64_t availableHostMemory(const path& root) {
    const auto kibibytes = numberIn(root / "proc/meminfo", "MemAvailable:");
    std::int64_t available = kibibytes ? *kibibytes * 1024 : kUnlimited;
    std::ifstream groups(root / "proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        for (const Cgroups& version : kCgroups) {
            const size_t at = line.find(version.marker);
            if (at == std::string::npos) continue;
            // A container sees its own group at the mount. A batch job's limit is on some group above its own.
            path group = root / version.mount;
            available = std::min(available, roomIn(group, version));
            for (const path& name : path(line.substr(at + std::string_view(version.marker).size())))
                available = std::min(available, roomIn(group /= name, version));
        }
    }
    return available;
}

}  // namespace genscope
