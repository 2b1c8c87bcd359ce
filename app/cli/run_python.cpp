#include "app/cli/commands.h"
namespace genscope::cli {
int runInPython(const RunArguments&, bool) {
    return 2;
}
int runScript(const RunArguments&, bool) {
    return 2;
}
}  // namespace genscope::cli
