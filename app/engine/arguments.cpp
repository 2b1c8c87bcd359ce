#include "app/engine/commands.h"
#include "core/base/strings.h"
#include "core/engine/model/placement.h"

namespace genscope::cli {

LoadOptions LoadArguments::over(LoadOptions options) const {
    options.dtype = dtype.value_or(options.dtype);
    if (tp && tp != options.tp) options.devices.clear();
    options.tp = tp.value_or(options.tp);
    if (devices) options.devices = splitList(*devices);
    if (plan) options.tpPlan = readPlan(*plan);
    return options;
}

}  // namespace genscope::cli
