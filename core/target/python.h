#pragma once

#include "core/target/child.h"

/// The Pythons of a machine, and how genscope's own package is run in one that has not installed it.
namespace genscope {

/// Those that the user probably means, best first: $GENSCOPE_PYTHON, the active environment, one in or above
/// `folder`, genscope's own build's, and those on the PATH. None is run.
std::vector<Path> likelyPythons(Host& host, const Path& folder = {});

/// The one that is `given`, as a path or a name on the PATH, or else the first likely one that has the `modules`.
/// Throws `InputError`, with what to install, if it lacks one of them.
Path findPython(Host& host, const std::string& given, const std::vector<std::string>& modules);

/// Runs `serve` of that module of genscope.control.
Launch launchOf(Host& host, const Path& python, const std::string& job);
std::unique_ptr<Child> startPython(Host& host, const Path& python, const std::string& job);

}  // namespace genscope
