#include "core/target/engine.h"

#include "core/target/child_target.h"
#include "core/target/programs.h"

namespace genscope {

Path findEngine() {
    constexpr const char* kName = "genscope-engine";
    if (isProgram(ownFolder() / kName)) return ownFolder() / kName;
    if (Path found = findOnPath(kName); !found.empty()) return found;
    throw Unsupported(
        kName,
        "running a model needs this program, which is neither in the same folder as genscope nor on the PATH. It comes "
        "with the .deb and the tarball, and packaging/setup.sh builds it. Traces open without it");
}

std::shared_ptr<Target> startEngine(const std::string& model, const LoadOptions& options, bool standIns,
                                    const Progress& progress, bool verifies) {
    Message question{{{"stand_ins", standIns}, {"verifies", verifies}}};
    question.fields.update({{"model", question.put(model)}, {"options", question.putRecord(options)}});
    return startTarget({findEngine(), {"serve"}}, std::move(question), progress);
}

}  // namespace genscope
