#include "core/base/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

namespace genscope {

std::int64_t availableHostMemory() {
    std::int64_t available = std::numeric_limits<std::int64_t>::max();
    std::ifstream memoryInfo("/proc/meminfo");
    for (std::string word; memoryInfo >> word;) {
        if (word == "MemAvailable:" && memoryInfo >> available) available *= 1024;
    }
    // In a container the machine's figure is not ours. The file says "max" when there is no limit.
    std::int64_t limit = 0;
    return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(available, limit) : available;
}

}  // namespace genscope
