#include "app/engine/commands.h"
#include "core/base/strings.h"
#include "core/engine/model/placement.h"

namespace genscope::cli {

LoadOptions LoadArguments::over(LoadOptions options) const {
    options.dtype = dtype.value_or(options.dtype);
    if (tensorParallel && tensorParallel != options.tensorParallel) options.devices.clear();
    options.tensorParallel = tensorParallel.value_or(options.tensorParallel);
    if (devices) options.devices = splitList(*devices);
    if (plan) options.plan = readPlan(*plan);
    return options;
}

}  // namespace genscope::cli
