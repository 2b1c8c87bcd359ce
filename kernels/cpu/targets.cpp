#include <hwy/targets.h>

#include "kernels/cpu/kernels.h"

namespace genscope::kernels::cpu {
namespace {

const std::vector<int64_t>& targets() {
    static const std::vector<int64_t> usable = hwy::SupportedAndGeneratedTargets();
    return usable;
}

}  // namespace

const std::vector<std::string>& instructionSets() {
    static const std::vector<std::string> names = [] {
        std::vector<std::string> found;
        for (const int64_t target : targets()) found.emplace_back(hwy::TargetName(target));
        return found;
    }();
    return names;
}

void useInstructionSet(const std::string& name) {
    for (const int64_t target : targets()) {
        if (name == hwy::TargetName(target)) hwy::SetSupportedTargetsForTest(target);
    }
}

}  // namespace genscope::kernels::cpu
