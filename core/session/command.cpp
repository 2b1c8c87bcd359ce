#include "core/session/command.h"

#include <regex>

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/base/shell.h"
#include "core/base/strings.h"
#include "core/target/llama_cpp.h"
#include "core/target/python.h"
#include "core/trace/reader.h"

namespace genscope {
namespace {

bool hasFedModel(const Path& trace) {
    return isPresent(trace) &&
           std::ranges::any_of(TraceReader(trace).steps(), [](const StepOutline& step) { return step.fed > 0; });
}

}  // namespace

Command parseCommand(const HostPointer& host, const std::string& text) {
    static const std::regex kVariable(R"(([A-Za-z_]\w*)=([\s\S]*))");
    Command command{.text = text, .host = host};
    const std::vector<std::string> words = splitCommand(text);
    auto word = words.begin();
    for (std::smatch parts; word != words.end() && std::regex_match(*word, parts, kVariable); ++word)
        command.variables[parts[1]] = parts[2];
    if (word == words.end()) throw InputError(text, "expected [NAME=VALUE...] PYTHON SCRIPT [ARGS...]");
    if (word->ends_with(".py")) {
        command.python = findPython(*host, "", {"torch", "numpy"});
    } else {
        command.python = findProgram(*host, *word);
        if (command.python.empty()) throw InputError(host->nameOf(*word), "no such program, file or model");
        if (!host->isRemote() && isNativeProgram(command.python)) {
            command.python.clear();
            command.words.assign(word, words.end());
            return command;
        }
        if (command.python.filename().string().find("python") == std::string::npos)
            throw InputError(*word,
                             "it is not a Python. Give the command as PYTHON SCRIPT [ARGS...], or PYTHON -m MODULE");
        ++word;
    }
    for (; word != words.end() && word->starts_with('-') && *word != "-m"; ++word) {
        if (*word == "-c" || *word == "-")
            throw InputError(text, "put the code in a script, so that its lines can be shown");
        command.options.push_back(*word);
        if ((*word == "-X" || *word == "-W") && word + 1 != words.end()) command.options.push_back(*++word);
    }
    command.words.assign(word, words.end());
    const bool isModule = !command.words.empty() && command.words[0] == "-m";
    if (std::ssize(command.words) < (isModule ? 2 : 1)) throw InputError(text, "it names no script");
    if (isModule) return command;
    const Found script = host->find(command.words[0]);
    if (script.kind == Found::Kind::Nothing) throw InputError(host->nameOf(command.words[0]), "no such script");
    if (host->isRemote()) command.words[0] = script.path;
    return command;
}

namespace {

CommandRun runLlamaCpp(const Command& command, const Path& trace, const CommandOptions& options,
                       const Progress& progress) {
    const RecordedRun recorded({command.words, trace, options.focus});
    if (const std::string why = recorded.obstacle(); !why.empty()) throw InputError(command.words[0], why);
    Launch launch = recorded.launch();
    launch.variables.insert(command.variables.begin(), command.variables.end());
    launch.console = std::make_shared<Console>();
    launch.console->endInput();
    Child child(*command.host, launch);
    const std::optional<int> status = child.finish({}, progress);
    recorded.finish(child.process().status().value_or(0));
    return {status, launch.console->drain()};
}

CommandRun runPython(const Command& command, const Path& trace, const CommandOptions& options,
                     const Progress& progress) {
    Launch launch = launchOf(*command.host, command.python, "compared");
    launch.arguments.insert(launch.arguments.begin(), command.options.begin(), command.options.end());
    launch.arguments.insert(launch.arguments.end(), command.words.begin(), command.words.end());
    launch.variables = command.variables;
    launch.console = std::make_shared<Console>();
    launch.console->endInput();
    std::optional<Child> child(std::in_place, *command.host, launch);
    Message order{{{"verifies", options.verifies ? Json(*options.verifies) : Json()},
                   {"compiles", options.compiles},
                   {"widens", options.widens},
                   {"trusts_code", command.trustsCode},
                   {"roughness", command.roughness},
                   {"sequences", Json::array()}}};
    order.fields.update(
        {{"trace", order.put(child->process().tracePath(trace))}, {"checkpoint", order.put(command.checkpoint)}});
    order.fields["focus"] = options.focus ? order.putRecord(*options.focus) : Json();
    for (const std::vector<Segment>& sequence : command.sequences)
        order.fields["sequences"].push_back(order.putRecords(sequence));
    CommandRun run{child->finish(order, progress)};
    child.reset();  // so that a host sends no more to a console that nobody reads
    run.printed = launch.console->drain();
    return run;
}

}  // namespace

CommandRun runCommand(const Command& command, const Path& trace, const CommandOptions& options,
                      const Progress& progress) {
    CommandRun run = (command.python.empty() ? runLlamaCpp : runPython)(command, trace, options, progress);
    if (hasFedModel(trace)) return run;
    const std::string said = lastLineOf(run.printed);
    throw InputError(command.text,
                     !command.checkpoint.empty()
                         ? "transformers cannot run it: " + said
                         : fmt::format("it {}, and called no model that genscope could find{}",
                                       run.status ? fmt::format("ended with status {}", *run.status) : "was killed",
                                       run.status == 0 || said.empty() ? "" : ". Its last line was: " + said));
}

}  // namespace genscope
