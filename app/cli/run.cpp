#include "app/cli/run.h"

#include <algorithm>
#include <csignal>

#include <unistd.h>

#include "core/base/mapped_file.h"
#include "core/base/strings.h"
#include "core/io/embeddings.h"
#include "core/io/outputs.h"
#include "core/session/opening.h"
#include "core/session/starting.h"
#include "core/session/tensors.h"
#include "core/target/resume.h"
#include "core/trace/database.h"
#include "core/trace/writer_lock.h"

namespace genscope::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

/// The files that a run reads, and its model's folder.
std::vector<Path> inputsOf(const RunArguments& arguments) {
    std::vector<Path> inputs{arguments.load.model, arguments.load.plan.value_or(""), arguments.python.value_or("")};
    if (const auto& from = arguments.from) inputs.insert(inputs.end(), {*from, from->substr(0, from->rfind('@'))});
    for (const InputArgument& input : arguments.inputs) {
        if (input.kind == InputArgument::Kind::Embeddings) inputs.push_back(EmbeddingSource::parse(input.value).file);
    }
    for (const std::string& text : arguments.edits) {
        const Edit edit(text.substr(text.find(':') + 1));
        if (edit.kind().takesValues) inputs.push_back(EmbeddingSource::parse(edit.word("from")).file);
    }
    for (const std::string& word : arguments.scriptArguments) {
        std::error_code ignored;
        const Path file = word.substr(word.starts_with('-') ? word.find('=') + 1 : 0);
        if (std::filesystem::is_regular_file(file, ignored)) inputs.push_back(file);
    }
    const Path folder =
        std::filesystem::absolute(arguments.load.model.empty() ? "." : arguments.load.model).parent_path();
    if (!arguments.load.model.empty() && isPresent(folder / "config.json")) inputs.push_back(folder);
    return inputs;
}

}  // namespace

/// From TRACE[@STEP]. A file's own name may hold an @.
std::unique_ptr<Restart> openRestart(const RunArguments& arguments) {
    if (!arguments.from) return nullptr;
    const std::string& text = *arguments.from;
    const size_t at = isPresent(text) ? std::string::npos : text.rfind('@');
    const auto step = at == std::string::npos ? std::nullopt : parseInteger(text.substr(at + 1));
    std::unique_ptr<Restart> restart(
        new Restart{std::move(*openTrace(step ? text.substr(0, at) : text, arguments.branch))});
    requireRepeatable(restart->trace);
    restart->step = restartStep(restart->trace, step);
    return restart;
}

/// Any file in a checkpoint's folder names that model, its own code included, but only a model takes inputs.
bool namesScript(const RunArguments& arguments) {
    if (!isScript(arguments.load.model)) return false;
    const Path config = Path(arguments.load.model).parent_path() / "config.json";
    return (arguments.inputs.empty() && !arguments.from) || arguments.host->find(config).kind == Found::Kind::Nothing;
}

void requireWritableOutputs(const RunArguments& arguments) {
    const std::vector<Path> inputs = inputsOf(arguments);
    std::map<Path, const char*> flags;  // by the files that they name
    const auto require = [&](const char* flag, const Path& file, OutputKind kind) {
        const auto [earlier, isNew] = flags.emplace(sideFile(std::filesystem::absolute(file), ""), flag);
        if (!isNew) throw InputError(file, std::string(flag) + " and " + earlier->second + " name the same file");
        requireReplaceable(file, kind, inputs, arguments.force);
    };
    if (arguments.logits) require("--logits", *arguments.logits, OutputKind::Logits);
    for (const std::string& text : arguments.tensors)
        require("--tensor", TensorExport::parse(text).file, OutputKind::Tensor);
    if (!arguments.trace) return;
    require("--trace", *arguments.trace, OutputKind::Trace);
    // Another writer is then met before the wait for the model.
    const WriterLock trial(*arguments.trace);
}

void makeWayForTrace(const RunArguments& arguments) {
    std::error_code ignored;
    if (arguments.force && arguments.trace && std::filesystem::is_regular_file(*arguments.trace, ignored) &&
        !isTraceFile(*arguments.trace))
        std::filesystem::remove(*arguments.trace, ignored);
}

void refuseFlags(const RunArguments& arguments, std::initializer_list<std::string_view> flags,
                 const std::string& cause) {
    const auto found = std::ranges::find_first_of(arguments.flags, flags);
    if (found != arguments.flags.end()) throw InputError(*found, cause);
}

void stopOnInterrupt() {
    std::signal(SIGINT, [](int) {
        interrupted = 1;
        std::signal(SIGINT, SIG_DFL);
    });
}

bool isInterrupted() {
    return interrupted != 0;
}

}  // namespace genscope::cli
