#include "app/engine/commands.h"
#include "core/engine/generate/loaded_model.h"

namespace genscope::cli {

int inspect(const LoadArguments& arguments, bool json) {
    return printModel(inspectModel(arguments.model, arguments.over({}, readPlan)), json);
}

}  // namespace genscope::cli
