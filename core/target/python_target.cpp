#include "core/target/python_target.h"

#include "core/target/child_target.h"
#include "core/target/llama_cpp.h"
#include "core/target/python.h"

namespace genscope {

std::shared_ptr<Target> startPythonModel(const HostPointer& host, const std::string& python, const Path& folder,
                                         const LoadOptions& options, bool trustsCode, const Progress& progress,
                                         std::optional<bool> verifies) {
    Message question{{{"trusts_code", trustsCode}, {"verifies", verifies ? Json(*verifies) : Json()}}};
    question.fields.update({{"model", question.put(folder)}, {"options", question.putRecord(options)}});
    const Path found = findPython(*host, python, {"torch", "transformers", "numpy"});
    return startTarget(host, launchOf(*host, found, "checkpoint"), std::move(question), progress);
}

std::shared_ptr<Target> startProgram(const Script& script, const std::shared_ptr<Console>& console,
                                     bool printsToError) {
    Host& host = *script.host;
    const Found file = host.find(script.file);
    const Found folder = script.folder.empty() ? Found{{}, Found::Kind::Folder} : host.find(script.folder);
    if (file.kind != Found::Kind::File) throw InputError(host.nameOf(script.file), "no such script");
    if (folder.kind != Found::Kind::Folder) throw InputError(host.nameOf(script.folder), "no such folder");
    if (!host.isRemote() && isNativeProgram(script.file)) return startLlamaCpp(script, console, printsToError);
    Launch launch = launchOf(host, findPython(host, script.python, {"torch", "numpy"}), "program");
    if (console) launch.arguments.insert(launch.arguments.begin(), "-u");
    launch.arguments.push_back(script.folder.empty() && !host.isRemote() ? script.file : file.path);
    launch.arguments.insert(launch.arguments.end(), script.arguments.begin(), script.arguments.end());
    launch.printsToError = printsToError;
    launch.console = console;
    launch.readsInput = true;
    launch.patience = std::chrono::seconds(3);
    Message question{{{"verifies", script.verifies ? Json(*script.verifies) : Json()}, {"compiles", script.compiles}}};
    question.fields["folder"] = question.put(folder.path);
    return startTarget(script.host, launch, std::move(question), {});
}

}  // namespace genscope
