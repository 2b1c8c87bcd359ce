#include "app/cli/run.h"

#include <algorithm>
#include <csignal>

#include <unistd.h>

#include "core/base/strings.h"
#include "core/target/tampering.h"
#include "core/trace/writer_lock.h"

namespace genscope::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

void requireWritable(const Path& file) {
    std::error_code ignored;
    if (std::filesystem::is_directory(file, ignored)) throw InputError(file, "it cannot be written: it is a folder");
    const bool isStream = std::filesystem::is_other(file, ignored);
    if (::access((isStream ? file : std::filesystem::absolute(file).parent_path()).c_str(), W_OK) != 0) {
        throw InputError(file, "it cannot be written: " + std::generic_category().message(errno));
    }
}

}  // namespace

Edits::Edits(const std::vector<std::string>& given) {
    for (const std::string& text : given) {
        const size_t colon = text.find(':');
        const auto step = parseInteger(text.substr(0, colon));
        if (!step || colon == std::string::npos)
            throw InputError(text, "expected STEP:EDIT, such as '3:hide-key slot=1'");
        const Edit checked(byStep_[*step].emplace_back(text.substr(colon + 1)));
    }
}

std::vector<std::string> Edits::at(int64_t step) const {
    const auto found = byStep_.find(step);
    return found == byStep_.end() ? std::vector<std::string>() : found->second;
}

void requireWritableOutputs(const RunArguments& arguments) {
    if (arguments.logits) requireWritable(*arguments.logits);
    if (!arguments.trace) return;
    requireWritable(*arguments.trace);
    // Another writer is then met before the wait for the model.
    const WriterLock trial(*arguments.trace);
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
