#include "core/session/edit_schedule.h"

#include "core/base/error.h"
#include "core/base/strings.h"
#include "core/target/tampering.h"

namespace genscope {

EditSchedule::EditSchedule(const std::vector<std::string>& given) {
    for (const std::string& text : given) {
        const size_t colon = text.find(':');
        const auto step = parseInteger(text.substr(0, colon));
        if (!step || colon == std::string::npos)
            throw InputError(text, "expected STEP:EDIT, such as '3:hide-key slot=1'");
        const Edit checked(byStep_[*step].emplace_back(text.substr(colon + 1)));
    }
}

std::vector<std::string> EditSchedule::at(int64_t step) const {
    const auto found = byStep_.find(step);
    return found == byStep_.end() ? std::vector<std::string>() : found->second;
}

}  // namespace genscope
