#include "core/session/edit_schedule.h"

#include "core/base/error.h"
#include "core/base/strings.h"
#include "core/session/tensors.h"

namespace genscope {

Edit readEdit(const std::string& text) {
    Edit edit(text);
    return edit.kind().takesValues ? Edit(text, readArray(edit.word("from"))) : edit;
}

EditSchedule::EditSchedule(const std::vector<std::string>& given) {
    for (const std::string& text : given) {
        const size_t colon = text.find(':');
        const auto step = parseInteger(text.substr(0, colon));
        if (!step || colon == std::string::npos)
            throw InputError(text, "expected STEP:EDIT, such as '3:hide-key slot=1'");
        byStep_[*step].push_back(readEdit(text.substr(colon + 1)));
    }
}

std::vector<Edit> EditSchedule::at(int64_t step) const {
    const auto found = byStep_.find(step);
    return found == byStep_.end() ? std::vector<Edit>() : found->second;
}

}  // namespace genscope
