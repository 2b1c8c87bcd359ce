#include "ui/state/starting.h"

#include "core/base/log.h"
#include "core/io/model_folder.h"
#include "core/target/engine.h"
#include "core/target/python.h"

namespace genscope::ui {

std::shared_ptr<Target> startModel(const ModelOrder& order, const Progress& progress) {
    try {
        return startEngine(order.name, order.load, order.standIns, progress);
    } catch (const Unsupported& lack) {
        if (order.name.empty()) throw;
        log::info(lack.what());
        try {
            return startPythonModel(order.python, findModelFolder(order.name), order.load, order.trustsCode, progress);
        } catch (const Untrusted&) {
            throw;
        } catch (const InputError& error) {
            const std::string first = lack.cause().substr(0, lack.cause().find(". "));
            throw InputError(lack.subject(), first + ". Nor can Python: " + error.what());
        }
    }
}

bool isScript(const Path& path) {
    return path.extension() == ".py";
}

}  // namespace genscope::ui
