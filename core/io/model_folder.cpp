#include "core/io/model_folder.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <regex>

#include <pwd.h>
#include <unistd.h>

#include "core/base/mapped_file.h"

namespace genscope {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepositoryPrefix = "models--";

std::string replaceFirst(std::string text, std::string_view from, std::string_view to) {
    const size_t at = text.find(from);
    return at == std::string::npos ? text : text.replace(at, from.size(), to);
}

/// Python's `os.path.expanduser`: a leading ~ or ~user.
std::string withHome(const std::string& path) {
    if (!path.starts_with('~')) return path;
    const std::string user = path.substr(1, path.find('/') - 1);
    const char* home = user.empty() ? std::getenv("HOME") : nullptr;
    if (home == nullptr) {
        const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
        if (account == nullptr) return path;
        home = account->pw_dir;
    }
    return home + path.substr(1 + user.size());
}

/// Python's `os.path.expandvars`: $NAME and ${NAME}, which stay as they are if NAME is not set.
std::string withVariables(std::string path) {
    static const std::regex kVariable(R"(\$(?:(\w+)|\{([^}]*)\}))");
    std::string expanded;
    for (std::smatch match; std::regex_search(path, match, kVariable); path = match.suffix()) {
        const char* value = std::getenv(match.str(match[1].matched ? 1 : 2).c_str());
        expanded += match.prefix().str() + (value != nullptr ? value : match.str());
    }
    return expanded + path;
}

/// The first of these variables that is set decides, as in huggingface_hub.
Path hubCache() {
    for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                          {"HUGGINGFACE_HUB_CACHE", ""},
                                          {"HF_HOME", "hub"},
                                          {"XDG_CACHE_HOME", "huggingface/hub"}}) {
        const char* value = std::getenv(variable);
        if (value != nullptr && *value != '\0') return Path(withVariables(withHome(value))) / below;
    }
    return withHome("~/.cache/huggingface/hub");
}

/// The snapshot that `main` points to, or else the newest.
std::optional<Path> snapshotOf(const Path& repository) {
    std::error_code ignored;
    std::string revision;
    if (std::ifstream(repository / "refs" / "main") >> revision && isPresent(repository / "snapshots" / revision)) {
        return repository / "snapshots" / revision;
    }
    std::optional<Path> newest;
    for (const auto& entry : fs::directory_iterator(repository / "snapshots", ignored)) {
        if (!newest || entry.last_write_time(ignored) > fs::last_write_time(*newest, ignored)) newest = entry.path();
    }
    return newest;
}

}  // namespace

Path findModelFolder(const std::string& model) {
    std::error_code ignored;
    if (fs::is_directory(model, ignored)) return snapshotOf(model).value_or(model);
    // Links are not followed: in the Hugging Face cache they lead to a folder of nameless blobs.
    if (isPresent(model)) return Path(model).has_parent_path() ? Path(model).parent_path() : ".";
    if (const auto cached =
            snapshotOf(hubCache() / (std::string(kRepositoryPrefix) + replaceFirst(model, "/", "--")))) {
        return *cached;
    }
    throw InputError(model,
                     "no such file or folder, and no model of that name in the local Hugging Face cache. "
                     "genscope downloads nothing: fetch a model first, with `hf download NAME`");
}

std::string modelNameOf(const Path& folder) {
    const Path absolute = (fs::absolute(folder) / "").lexically_normal().parent_path();
    const std::string repository = absolute.parent_path().parent_path().filename();
    if (!repository.starts_with(kRepositoryPrefix)) return absolute.filename();
    return replaceFirst(repository.substr(kRepositoryPrefix.size()), "--", "/");
}

std::vector<std::string> cachedModelNames() {
    std::error_code ignored;
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(hubCache(), ignored)) {
        const auto snapshot = snapshotOf(entry.path());
        if (snapshot && isPresent(*snapshot / "config.json")) names.push_back(modelNameOf(*snapshot));
    }
    std::ranges::sort(names);
    return names;
}

Path demoModelFolder() {
    return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "share" / "genscope" / "demo";
}

}  // namespace genscope
