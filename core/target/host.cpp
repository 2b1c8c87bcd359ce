#include "core/target/host.h"

#include <cstdlib>
#include <mutex>
#include <sstream>

#include <sys/wait.h>
#include <unistd.h>

#include "core/base/host_memory.h"
#include "core/io/adapter.h"
#include "core/io/file_kind.h"
#include "core/io/model_folder.h"
#include "core/target/gguf.h"
#include "core/target/local_process.h"

namespace genscope {
namespace {

class ThisMachine final : public Host {
public:
    std::string name() const override { return ""; }

    std::unique_ptr<Process> start(const Launch& launch) override { return std::make_unique<LocalProcess>(launch); }

    /// They are this process's children, if it has made itself a subreaper.
    bool hasLeftovers() override { return ::waitpid(-1, nullptr, WNOHANG) >= 0; }

    int64_t availableMemory() override { return availableHostMemory(); }

    Surroundings surroundings() override {
        const Path above = ownFolder().parent_path();
        // In the wheel, the program lies inside the package.
        const bool isInWheel = find(above / "control/start.py").kind == Found::Kind::File;
        Surroundings here{.ownFolder = ownFolder(),
                          .package = isInWheel ? above : above / "share/genscope/python/genscope"};
        for (const char* variable : {"PATH", "GENSCOPE_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX"}) {
            if (const char* value = std::getenv(variable)) here.variables[variable] = value;
        }
        return here;
    }

    std::vector<Path> programsAmong(const std::vector<Path>& files) override {
        std::vector<Path> programs;
        std::ranges::copy_if(files, std::back_inserter(programs), [this](const Path& file) {
            return find(file).kind == Found::Kind::File && access(file.c_str(), X_OK) == 0;
        });
        return programs;
    }

    Found find(const Path& path) override {
        std::error_code ignored;
        const auto status = std::filesystem::status(path, ignored);
        return {std::filesystem::absolute(path, ignored), is_regular_file(status) ? Found::Kind::File
                                                          : is_directory(status)  ? Found::Kind::Folder
                                                                                  : Found::Kind::Nothing};
    }

    Path folderWith(const Path& model, const char* name) override {
        return genscope::folderWith(settingsOf(model, false, {}), name);
    }

    Path settingsOf(const Path& model, bool /*withVocabulary*/, const Progress& /*progress*/) override {
        return isGguf(model) ? modelFolder(model) : model;
    }

    Path modelFolder(const std::string& model) override {
        if (isGguf(model)) return unpacked(model);
        return std::filesystem::absolute(model.empty() ? demoModelFolder() : findModelFolder(model)).lexically_normal();
    }

private:
    /// Asking a Python takes a second, even if the file is in its cache.
    Path unpacked(const Path& file) {
        std::error_code ignored;
        const std::scoped_lock lock(turn_);
        Path& folder = unpacked_[{find(file).path, std::filesystem::last_write_time(file, ignored)}];
        if (folder.empty() || !isPresent(folder)) folder = GgufReader{*this}.unpack(file, {}, {});
        return folder;
    }

    std::mutex turn_;
    std::map<std::pair<Path, std::filesystem::file_time_type>, Path> unpacked_;
};

}  // namespace

const HostPointer& thisMachine() {
    static const HostPointer machine = std::make_shared<ThisMachine>();
    return machine;
}

Path findProgram(Host& host, const std::string& name) {
    std::vector<Path> places;
    if (Path(name).has_parent_path()) {
        places.push_back(host.find(name).path);
    } else {
        std::istringstream folders(host.surroundings().variables["PATH"]);
        for (std::string folder; std::getline(folders, folder, ':');) {
            if (Path(folder).is_absolute()) places.push_back(Path(folder) / name);
        }
    }
    const std::vector<Path> programs = host.programsAmong(places);
    return programs.empty() ? Path() : programs.front();
}

Path ownFolder() {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

}  // namespace genscope
