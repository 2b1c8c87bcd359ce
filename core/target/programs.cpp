#include "core/target/programs.h"

#include <cstdlib>
#include <sstream>

#include <unistd.h>

namespace genscope {

Path ownFolder() {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

bool isProgram(const Path& file) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
}

Path findOnPath(const std::string& name) {
    const char* path = std::getenv("PATH");
    std::istringstream folders(path != nullptr ? path : "");
    for (std::string folder; std::getline(folders, folder, ':');) {
        if (Path(folder).is_absolute() && isProgram(Path(folder) / name)) return Path(folder) / name;
    }
    return {};
}

}  // namespace genscope
