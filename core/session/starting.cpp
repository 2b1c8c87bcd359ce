#include "core/session/starting.h"

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/io/file_kind.h"
#include "core/target/engine.h"
#include "core/target/gguf.h"
#include "core/target/llama_cpp.h"
#include "core/target/python.h"
#include "core/target/resume.h"

namespace genscope {

std::shared_ptr<Target> startModel(const ModelSource& source, const Progress& progress) {
    // The target then finds it in the cache.
    if (isGguf(source.name)) GgufReader{*source.host, source.python}.unpack(source.name, {}, progress);
    try {
        return startEngine(source.host, source.name, source.load, source.standIns, progress, source.verifies);
    } catch (const Unsupported& lack) {
        if (source.name.empty()) throw;
        log::info(lack.what());
        try {
            return startPythonModel(source.host, source.python, source.host->modelFolder(source.name), source.load,
                                    source.trustsCode, progress, source.verifies);
        } catch (const Untrusted&) {
            throw;
        } catch (const InputError& error) {
            const std::string first = lack.cause().substr(0, lack.cause().find(". "));
            throw InputError(lack.subject(), first + ". Python cannot run it either: " + error.what());
        }
    }
}

std::string modelToResume(Host& host, const ModelInfo& traced, const ModelInfo* atHand) {
    if (traced.path.empty()) return "";
    if (const Found found = host.find(traced.path); found.kind != Found::Kind::Nothing) return found.path;
    const bool isAlike =
        atHand != nullptr && atHand->family == traced.family && atHand->parameters == traced.parameters;
    return isAlike ? atHand->path : traced.name;
}

std::shared_ptr<Target> startToResume(const HostPointer& host, const Path& trace, const std::string& model,
                                      const LoadOptions& load, std::shared_ptr<Target> ready,
                                      const Progress& progress) {
    try {
        if (!ready) ready = startEngine(host, model, load, true, progress);
    } catch (const InputError& error) {
        throw InputError(
            trace.filename(),
            std::string("continuing a trace needs its model, so open the model first and then the trace. ") +
                error.what());
    }
    requireSameModel(TraceReader(trace), ready->info().model);
    return ready;
}

Segment samplePrompt(const TargetInfo& target) {
    return target.hasTokenizer ? Segment{.kind = Segment::Kind::Text, .text = "Once upon a time,"}
                               : Segment{.ids = {1, 2, 3}};
}

std::string programNamed(const std::string& name) {
    const Path program = isPresent(name) || name.empty() ? Path() : findProgram(*thisMachine(), name);
    return isNativeProgram(program) ? program.string() : name;
}

bool isScript(const Path& path) {
    return path.extension() == ".py" || isNativeProgram(path);
}

}  // namespace genscope
