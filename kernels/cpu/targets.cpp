#include <algorithm>

#include <hwy/targets.h>

#include "kernels/cpu/kernels.h"

namespace genscope::kernels::cpu {
namespace {

struct InstructionSet {
    std::string name;
    int64_t target;
    bool multipliesPairs;
};

const std::vector<InstructionSet>& usableSets() {
    static const std::vector<InstructionSet> usable = [] {
        std::vector<InstructionSet> found;
        for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
#if HWY_ARCH_X86
            if (target <= HWY_AVX3 && __builtin_cpu_supports("avx512bf16"))
                found.push_back({hwy::TargetName(target) + std::string("_BF16"), target, true});
#endif
            found.push_back({hwy::TargetName(target), target, false});
        }
        return found;
    }();
    return usable;
}

size_t setInUse = 0;

}  // namespace

const std::vector<std::string>& instructionSets() {
    static const std::vector<std::string> names = [] {
        std::vector<std::string> found;
        for (const InstructionSet& set : usableSets()) found.push_back(set.name);
        return found;
    }();
    return names;
}

void useInstructionSet(const std::string& name) {
    setInUse = std::ranges::find(instructionSets(), name) - instructionSets().begin();
    hwy::SetSupportedTargetsForTest(usableSets().at(setInUse).target);
}

bool multipliesPairs() {
    return usableSets()[setInUse].multipliesPairs;
}

}  // namespace genscope::kernels::cpu
