#include "core/target/python.h"

#include <fmt/format.h>

namespace genscope {
namespace {

/// Empty if it has them all.
std::string lackOf(Host& host, const Path& python, const std::vector<std::string>& modules) {
    try {
        const Json missing = startPython(host, python, "probe")->ask({{{"do", "lacks"}, {"modules", modules}}}).fields;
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

std::vector<Path> likelyPythons(Host& host, const Path& folder) {
    Surroundings there = host.surroundings();
    std::vector<Path> places{there.namedPython};
    for (const auto& [variable, below] :
         {std::pair{"GENSCOPE_PYTHON", ""}, {"VIRTUAL_ENV", "/bin/python"}, {"CONDA_PREFIX", "/bin/python"}}) {
        if (there.variables.contains(variable)) places.emplace_back(there.variables[variable] + below);
    }
    for (Path above = folder; above.has_relative_path(); above = above.parent_path()) {
        for (const char* name : {".venv", "venv"}) places.push_back(above / name / "bin/python");
    }
    places.push_back(there.ownFolder.parent_path() / "venv/bin/python");
    for (const char* name : {"python3", "python"}) places.push_back(findProgram(host, name));
    std::ranges::copy(there.otherPythons, std::back_inserter(places));
    std::vector<Path> found;
    for (const Path& python : host.programsAmong(places)) {
        if (std::ranges::count(found, python) == 0) found.push_back(python);
    }
    return found;
}

Path findPython(Host& host, const std::string& given, const std::vector<std::string>& modules) {
    if (const std::string named = given.empty() ? host.surroundings().namedPython.string() : given; !named.empty()) {
        Path python = findProgram(host, named);
        const std::string lack = python.empty() ? "there is no such program" : lackOf(host, python, modules);
        if (!lack.empty()) throw InputError(host.nameOf(named), lack);
        return python;
    }
    for (const Path& python : likelyPythons(host)) {
        if (lackOf(host, python, modules).empty()) return python;
    }
    throw InputError(host.isRemote() ? "Python on " + host.name() : "Python",
                     fmt::format("none was found that has {}. Install with: python3 -m pip install {}. Or name one {}",
                                 fmt::join(modules, ", "), fmt::join(modules, " "),
                                 host.isRemote() ? "by its path there" : "in GENSCOPE_PYTHON"));
}

Launch launchOf(Host& host, const Path& python, const std::string& job) {
    return {
        .program = python, .arguments = {host.surroundings().package / "control/start.py", job}, .printsToError = true};
}

std::unique_ptr<Child> startPython(Host& host, const Path& python, const std::string& job) {
    return std::make_unique<Child>(host, launchOf(host, python, job));
}

}  // namespace genscope
