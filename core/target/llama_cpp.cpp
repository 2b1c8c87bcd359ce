#include "core/target/llama_cpp.h"

#include <csignal>
#include <cstring>
#include <random>

#include <fmt/format.h>
#include <sys/wait.h>

#include "core/base/mapped_file.h"
#include "core/base/shell.h"
#include "core/target/host.h"
#include "core/trace/reader.h"
#include "core/trace/secrets.h"
#include "core/trace/trace_file.h"

namespace genscope {
namespace {

Path preloadedLibrary() {
    constexpr const char* kName = "libgenscope-preload.so";
    // In the wheel, it lies beside the program.
    for (const Path& folder : {ownFolder(), ownFolder().parent_path() / "lib/genscope"}) {
        if (!isPresent(folder / kName)) continue;
        if (folder.string().find_first_of(" :") != std::string::npos)
            throw InputError(folder, "a library cannot be preloaded from a folder whose path has a blank or a colon");
        return folder / kName;
    }
    throw InputError(kName, "recording llama.cpp needs this library, which comes with genscope but was not found");
}

bool isCrash(int status) {
    constexpr std::array kCrashes{SIGABRT, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    return WIFSIGNALED(status) && std::ranges::count(kCrashes, WTERMSIG(status)) > 0;
}

}  // namespace

RecordedRun::RecordedRun(Recorded order) : order_(std::move(order)) {
    std::random_device random;
    run_ = fmt::format("{:08x}{:08x}", random(), random());
    launch_.program = findProgram(*thisMachine(), order_.words.at(0));
    if (launch_.program.empty()) throw InputError(order_.words[0], "no such program");
    launch_.arguments.assign(order_.words.begin() + 1, order_.words.end());
    order_.trace = std::filesystem::absolute(order_.trace);
    SessionInfo session{
        .writer = "genscope recorder " GENSCOPE_VERSION, .command = joinCommand(order_.words), .runId = run_};
    session.command = Secrets(session).maskedCommand(session.command);
    const std::string trace = order_.trace;
    Json told{{"trace", std::vector<unsigned char>(trace.begin(), trace.end())},
              {"session", codec::encode(session).json},
              {"is_stepped", order_.isStepped}};
    if (order_.focus) told["focus"] = codec::encode(*order_.focus).json;
    // The user's own come first, as a sanitizer's must.
    const char* others = std::getenv("LD_PRELOAD");
    launch_.variables = {
        {"GENSCOPE_GGML", told.dump()},
        {"LD_PRELOAD", (others != nullptr ? others + std::string(":") : "") + preloadedLibrary().string()}};
}

std::string RecordedRun::obstacle() const try {
    const MappedFile file(launch_.program);
    const auto has = [&](std::string_view text) { return file.bytes().find(text) != std::string_view::npos; };
    const bool isStatic =
        file.bytes().starts_with("\177ELF") && has("GGML_ASSERT") && !has("libggml-base.so") && !has("libllama.so");
    return isStatic ? "it is a static build of llama.cpp, which no library can be put in front of. Build it with "
                      "-DBUILD_SHARED_LIBS=ON"
                    : "";
} catch (const InputError&) {
    return "";  // it may be run, but not read
}

std::vector<Path> RecordedRun::finish(int status) const {
    std::vector<Path> traces;
    Path path = order_.trace;
    for (int part = 2; isTraceFile(path); ++part) {
        std::optional<TraceReader> trace(std::in_place, path);
        const bool isOwn = trace->session().runId == run_;
        const bool hasSteps = !trace->steps().empty();
        trace.reset();
        if (isOwn && !lastWriterOf(path).isRunning)
            closeLeftTrace(path, isCrash(status) ? "the program " + describeStatus(status) : "");
        if (isOwn && (hasSteps || isCrash(status))) traces.push_back(path);
        path = pathOfPart(order_.trace, part);
    }
    return traces;
}

bool isNativeProgram(const Path& path) try {
    if (thisMachine()->programsAmong({path}).empty() || isSqliteFile(path) || path.extension() == ".py") return false;
    const MappedFile file(path);
    return path.filename().string().find("python") == std::string::npos &&
           (file.bytes().starts_with("\177ELF") || file.bytes().starts_with("#!"));
} catch (const InputError&) {
    return false;
}

std::string describeStatus(int status) {
    return WIFSIGNALED(status) ? fmt::format("was ended by a signal ({})", strsignal(WTERMSIG(status)))
                               : fmt::format("ended with status {}", WEXITSTATUS(status));
}

}  // namespace genscope
