#include "core/target/engine.h"

#include "core/target/child_target.h"

namespace genscope {

Path findEngine(Host& host) {
    constexpr const char* kName = "genscope-engine";
    if (const auto beside = host.programsAmong({host.surroundings().ownFolder / kName}); !beside.empty())
        return beside.front();
    if (Path found = findProgram(host, kName); !found.empty()) return found;
    if (host.isRemote()) throw Unsupported(host.name(), "it has no genscope-engine on its PATH");
    throw Unsupported(
        kName,
        "running a model needs this program, which is neither in the same folder as genscope nor on the PATH. It comes "
        "with the .deb and the tarball, and packaging/setup.sh builds it. Traces open without it");
}

std::shared_ptr<Target> startEngine(const HostPointer& host, const std::string& model, const LoadOptions& options,
                                    bool standIns, const Progress& progress, std::optional<bool> verifies) {
    host->connect(progress);
    const Path engine = findEngine(*host);
    Message question{{{"stand_ins", standIns}, {"verifies", verifies ? Json(*verifies) : Json()}}};
    // No shell there has expanded a ~.
    const std::string name = host->isRemote() && !model.empty() ? host->modelFolder(model).string() : model;
    question.fields.update({{"model", question.put(name)}, {"options", question.putRecord(options)}});
    return startTarget(host, {engine, {"serve"}}, std::move(question), progress);
}

}  // namespace genscope
