#include "core/target/python.h"

#include <cstdlib>

#include <fmt/format.h>

#include "core/target/programs.h"

namespace genscope {
namespace {

/// Empty if it has them all.
std::string lackOf(const Path& python, const std::vector<std::string>& modules) {
    try {
        const Json missing = startPython(python, "probe")->ask({{{"do", "lacks"}, {"modules", modules}}}).fields;
        const auto names = missing.at("modules").get<std::vector<std::string>>();
        return names.empty() ? ""
                             : fmt::format("it lacks {}. To install: {} -m pip install {}", fmt::join(names, ", "),
                                           python.string(), fmt::join(names, " "));
    } catch (const InputError& error) {
        return error.cause();
    } catch (const std::exception&) {
        return "it is not Python 3.10 or later";
    }
}

}  // namespace

std::vector<Path> likelyPythons(const Path& folder) {
    std::vector<Path> found;
    const auto add = [&](const Path& python) {
        if (isProgram(python) && std::ranges::count(found, python) == 0) found.push_back(python);
    };
    for (const auto& [variable, below] :
         {std::pair{"GENSCOPE_PYTHON", ""}, {"VIRTUAL_ENV", "/bin/python"}, {"CONDA_PREFIX", "/bin/python"}}) {
        if (const char* value = std::getenv(variable)) add(Path(value).concat(below));
    }
    for (Path above = folder; above.has_relative_path(); above = above.parent_path()) {
        for (const char* name : {".venv", "venv"}) add(above / name / "bin/python");
    }
    add(ownFolder().parent_path() / "venv/bin/python");
    for (const char* name : {"python3", "python"}) add(findOnPath(name));
    return found;
}

Path findPython(const std::string& given, const std::vector<std::string>& modules) {
    if (!given.empty()) {
        const Path python = Path(given).has_parent_path() ? std::filesystem::absolute(given) : findOnPath(given);
        const std::string lack = isProgram(python) ? lackOf(python, modules) : "there is no such program";
        if (!lack.empty()) throw InputError(given, lack);
        return python;
    }
    for (const Path& python : likelyPythons()) {
        if (lackOf(python, modules).empty()) return python;
    }
    throw InputError("Python", fmt::format("none was found that has {0}. Install with: python3 -m pip install {1}. Or "
                                           "name one in GENSCOPE_PYTHON",
                                           fmt::join(modules, ", "), fmt::join(modules, " ")));
}

Launch launchOf(const Path& python, const std::string& job) {
    const Path start = ownFolder().parent_path() / "share/genscope/python/genscope/control/start.py";
    std::error_code ignored;
    // In the wheel, the program lies inside the package.
    const Path beside = ownFolder().parent_path() / "control/start.py";
    return {.program = python,
            .arguments = {std::filesystem::exists(beside, ignored) ? beside : start, job},
            .printsToError = true};
}

std::unique_ptr<Child> startPython(const Path& python, const std::string& job) {
    return std::make_unique<Child>(launchOf(python, job));
}

}  // namespace genscope
