#include "core/target/python_target.h"

#include "core/target/child_target.h"
#include "core/target/python.h"

namespace genscope {

std::shared_ptr<Target> startPythonModel(const std::string& python, const Path& folder, const LoadOptions& options,
                                         bool trustsCode, const Progress& progress, std::optional<bool> verifies) {
    Message question{{{"trusts_code", trustsCode}, {"verifies", verifies ? Json(*verifies) : Json()}}};
    question.fields.update({{"model", question.put(folder)}, {"options", question.putRecord(options)}});
    const Path found = findPython(python, {"torch", "transformers", "numpy"});
    return startTarget(launchOf(found, "checkpoint"), std::move(question), progress);
}

std::shared_ptr<Target> startProgram(const Script& script, const std::shared_ptr<Console>& console,
                                     bool printsToError) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(script.file, ignored)) throw InputError(script.file, "no such script");
    if (!script.folder.empty() && !std::filesystem::is_directory(script.folder, ignored))
        throw InputError(script.folder, "no such folder");
    Launch launch = launchOf(findPython(script.python, {"torch", "numpy"}), "program");
    if (console) launch.arguments.insert(launch.arguments.begin(), "-u");
    launch.arguments.push_back(script.folder.empty() ? script.file : std::filesystem::absolute(script.file));
    launch.arguments.insert(launch.arguments.end(), script.arguments.begin(), script.arguments.end());
    launch.printsToError = printsToError;
    launch.console = console;
    launch.patience = std::chrono::seconds(3);
    Message question{{{"verifies", script.verifies ? Json(*script.verifies) : Json()}, {"compiles", script.compiles}}};
    question.fields["folder"] = question.put(script.folder);
    return startTarget(launch, std::move(question), {});
}

}  // namespace genscope
