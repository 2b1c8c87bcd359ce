#include <csignal>

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include "app/cli/check.h"
#include "app/cli/output.h"
#include "core/base/shell.h"
#include "core/base/strings.h"
#include "core/io/outputs.h"
#include "core/target/llama_cpp.h"
#include "core/trace/writer_lock.h"

namespace genscope::cli {
namespace {

void tellOnError(const std::string& what) {
    fmt::print(stderr, "genscope: {}\n", printable(what));
}

[[noreturn]] void becomeProgram(const Launch& launch, std::vector<std::string> words) {
    for (const auto& [name, value] : launch.variables) ::setenv(name.c_str(), value.c_str(), 1);
    std::vector<char*> pointers(words.size() + 1);
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
    std::signal(SIGXFSZ, SIG_DFL);
    ::execvp(launch.program.c_str(), pointers.data());
    tellOnError(words[0] + " cannot be started: " + std::generic_category().message(errno));
    ::_exit(kBadInput);
}

/// The program has this process's streams and terminal. Gives its status, as `waitpid` does.
int runInForeground(const Launch& launch, const std::vector<std::string>& words) {
    sigset_t watched;
    sigset_t before;
    sigemptyset(&watched);
    for (const int number : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGHUP}) sigaddset(&watched, number);
    sigprocmask(SIG_BLOCK, &watched, &before);
    std::signal(SIGCHLD, SIG_DFL);
    const pid_t child = ::fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), words[0]);
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &before, nullptr);
        becomeProgram(launch, words);
    }
    int status = 0;
    while (::waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t signal{};
        // The terminal has sent its own signals to the program too.
        if (sigwaitinfo(&watched, &signal) > 0 && signal.si_signo != SIGCHLD && signal.si_code != SI_KERNEL)
            ::kill(child, signal.si_signo);
    }
    sigprocmask(SIG_SETMASK, &before, nullptr);
    return status;
}

}  // namespace

int record(const RecordArguments& arguments) {
    if (arguments.words.empty())
        throw InputError("record", "name a program after --, as in: record -- llama-server -m model.gguf");
    const Path trace = arguments.trace.value_or(Path(arguments.words[0]).stem().concat(".gstrace"));
    const RecordedRun run({arguments.words, trace});
    const std::vector<Path> inputs(arguments.words.begin(), arguments.words.end());
    requireReplaceable(trace, OutputKind::Trace, inputs, false);
    if (lastWriterOf(trace).isRunning)
        throw InputError(trace, "another run is writing it; wait for that to end, or choose another name");
    const std::string obstacle = run.obstacle();
    if (!obstacle.empty()) tellOnError(fmt::format("{} runs unrecorded, because {}", arguments.words[0], obstacle));
    const int status = runInForeground(run.launch(), arguments.words);
    const int own = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    const std::vector<Path> traces = run.finish(status);
    if (traces.empty()) {
        if (obstacle.empty())
            tellOnError(fmt::format("no step was recorded. {} ran no model through llama.cpp's shared libraries",
                                    arguments.words[0]));
        return own != 0 || !arguments.checks ? own : kIncomplete;
    }
    const std::string name = shellWord(traces[0] == absolute(trace) ? trace.string() : traces[0].string());
    tellOnError("the verdict on " + name);
    // Standard output stays the program's.
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    const int verdict = check({traces[0]}, {}, false);
    printLine(fmt::format("To hold it to its checkpoint: genscope-cli check {} --model CHECKPOINT", name));
    return own != 0 || !arguments.checks ? own : verdict;
}

}  // namespace genscope::cli
