#include <csignal>
#include <cstdio>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <unistd.h>

#include "app/cli/check.h"
#include "app/cli/commands.h"
#include "app/cli/refusals.h"
#include "app/cli/run.h"
#include "core/base/mapped_file.h"
#include "core/base/strings.h"
#include "core/io/file_kind.h"
#include "core/session/starting.h"
#include "core/ssh/remote_host.h"
#include "core/target/engine.h"
#include "core/target/gguf.h"

namespace genscope::cli {
namespace {

using Kind = InputArgument::Kind;

constexpr const char* kForceHelp = "Replace an output even if genscope did not write it, unless it is an input";

void addInput(CLI::App& command, std::vector<InputArgument>& inputs, Kind kind, const char* name, const char* value,
              const char* help) {
    const auto add = [&inputs, kind](const std::string& text) { inputs.push_back({kind, text}); };
    command.add_option_function<std::string>(name, add, help)->trigger_on_parse()->type_name(value)->group("Inputs");
}

/// CLI11 would read 010 as octal, and clamp what overflows.
void addInteger(CLI::App& command, const char* name, std::optional<int64_t>& value, const char* help) {
    const auto parse = [&value, name](const std::string& text) {
        value = parseInteger(text);
        if (!value) throw CLI::ValidationError(name, text + " is not a whole number");
    };
    command.add_option_function<std::string>(name, parse, help)->type_name("N");
}

/// --NAME and --no-NAME. CLI11 would take neither for a no.
void addEither(CLI::App& command, const std::string& name, std::optional<bool>& value, const char* yes,
               const char* no) {
    CLI::Option* on = command.add_flag_callback("--" + name, [&value] { value = true; }, yes);
    command.add_flag_callback("--no-" + name, [&value] { value = false; }, no)->excludes(on);
}

void addLoadOptions(CLI::App& command, LoadArguments& load) {
    command.add_option("MODEL", load.model,
                       "A checkpoint folder, a file in one, a GGUF file, or a name in the local Hugging Face cache");
    command.add_option("--dtype", load.dtype, "The dtype to compute in: float32, bfloat16 or float16");
    command.add_option("--devices", load.devices,
                       "Split the layers over these devices, such as cuda:0,cuda:1 or cpu:0,cpu:1");
    addInteger(command, "--tp", load.tp, "Shard each layer across N devices");
    command
        .add_option("--tp-plan", load.plan,
                    "A JSON object that maps module names to transformers' tensor-parallel styles")
        ->type_name("FILE");
}

void addInputs(CLI::App& command, RunArguments& run) {
    addInput(command, run.inputs, Kind::Prompt, "--prompt", "TEXT",
             "Text to feed. Inputs are joined in the order given");
    addInput(command, run.inputs, Kind::Chat, "--chat", "TEXT",
             "A user message, formatted with the model's chat template");
    command.add_option("--system", run.system, "A system message to put before the user message")
        ->type_name("TEXT")
        ->group("Inputs");
    addInput(command, run.inputs, Kind::Ids, "--ids", "1,2,3", "Token ids");
    addInput(command, run.inputs, Kind::Embeddings, "--embeds", "FILE[:KEY]",
             "A file of embedding rows. With --chat, they go inside the user message");
    command
        .add_flag_callback(
            "--next-row", [&run] { run.inputs.push_back({Kind::NextRow}); }, "Start another row of the batch")
        ->trigger_on_parse()
        ->group("Inputs");
}

void addPython(CLI::App& command, std::optional<std::string>& python, bool& trustsCode, const char* help) {
    command.add_option("--python", python, help)->type_name("PYTHON")->group("Python");
    command.add_flag("--trust-remote-code", trustsCode, "Allow Python to run the code that comes with a checkpoint")
        ->group("Python");
}

void addDiffOptions(CLI::App& command, DiffArguments& diff, RunArguments& given) {
    auto& [a, b] = diff.sides;
    command.add_option("GOOD", a.trace,
                       "The one that works: a trace, a report's zip, a checkpoint, a LoRA's folder or a GGUF file");
    command.add_option("BAD", b.trace, "The one that does not");
    command
        .add_option("--run", diff.commands,
                    "'[NAME=VALUE...] PYTHON SCRIPT [ARGS...]', a llama.cpp command, or a path. Give it twice, in the "
                    "place of GOOD and BAD")
        ->type_name("COMMAND")
        ->allow_extra_args(false);
    addInteger(command, "--branch-a", a.branch,
               "The branch of GOOD to read (default 0, or the one that the report is about)");
    addInteger(command, "--branch-b", b.branch, "The same for BAD");
    addInteger(command, "--request-a", a.request,
               "Compare only this request of GOOD, if that is an inference server's trace");
    addInteger(command, "--request-b", b.request, "The same for BAD");
    command.add_flag("--files-only", diff.onlyFiles, "Compare two checkpoints' files, and run neither");
    command.add_option("-o,--output", diff.report, "Also write a report: OUT.html, OUT.md or OUT.zip");
    command.add_flag("--force", given.force, kForceHelp);
    addInputs(command, given);
    addPython(command, given.python, given.trustsCode, "The Python whose transformers runs the checkpoints");
}

void addRunOptions(CLI::App& command, RunArguments& run) {
    addLoadOptions(command, run.load);
    addInputs(command, run);
    addInteger(command, "--max-new-tokens", run.maxNewTokens, "Stop after N tokens (default 100)");
    command.add_flag("--ignore-eos", run.ignoreEos, "Do not stop at an end-of-sequence token");
    command.add_option("--temperature", run.temperature, "Sample at this temperature instead of decoding greedily");
    addInteger(command, "--top-k", run.topK, "Sample among the N likeliest tokens");
    command.add_option("--top-p", run.topP, "Sample among the likeliest tokens that add up to this probability");
    command.add_option("--repetition-penalty", run.repetitionPenalty,
                       "Values above 1 penalise tokens that are already in the sequence");
    addEither(command, "generation-config", run.usesGenerationConfig,
              "Apply every supported setting in generation_config.json, even with --from; other flags override it",
              "Ignore the model's generation_config.json");
    addInteger(command, "--seed", run.seed, "For sampling (default 0)");
    command.add_option("--cache", run.cache, "dynamic (the default), static or none");
    addInteger(command, "--max-cache-len", run.maxCacheLen,
               "The number of slots in a static cache (default: just enough)");
    addInteger(command, "--prefill-chunk", run.prefillChunk, "Feed at most N positions per step");
    command.add_option("--from", run.from, "Continue from a step of a trace (default: its last)")
        ->type_name("TRACE[@STEP]");
    addInteger(command, "--branch", run.branch, "The branch of that trace (default 0)");
    command.add_option("--fault", run.fault, "Turn on a known bug; give an unknown name to list them all")
        ->type_name("NAME");
    command.add_option("--edit", run.edits, "Change one step by hand, such as '3:hide-key slot=1'")
        ->type_name("STEP:EDIT")
        ->allow_extra_args(false);
    command.add_option("--trace", run.trace, "Write the trace to this .gstrace file")->type_name("OUT");
    command.add_option("--logits", run.logits, "Write the logits of each new token to this file")->type_name("OUT.npy");
    command
        .add_option("--tensor", run.tensors,
                    "Write a module's output at a step, such as '0:model.layers.3.mlp=mlp.npy'")
        ->type_name("STEP:PATH=OUT.npy")
        ->allow_extra_args(false);
    command.add_flag("--force", run.force, kForceHelp);
    addPython(command, run.python, run.trustsCode,
              "The Python that runs the script, or that runs the model with transformers");
    addEither(command, "verify", run.verifies, "Compare every step with a cache-free pass, however long that takes",
              "Do not compare steps with a cache-free pass");
    addEither(command, "compiled", run.compiles, "Leave a script's torch.compile on (the default)",
              "Turn torch.compile off, so that genscope can see inside the model");
    command.footer(
        "To run a program, give SCRIPT.py or a llama.cpp program in place of MODEL. Put its own arguments "
        "after --.");
}

std::vector<std::string> flagsGivenTo(const CLI::App& command) {
    std::vector<std::string> flags;
    for (const CLI::Option* option : command.parse_order()) {
        if (option->nonpositional()) flags.push_back(option->get_name());
    }
    return flags;
}

/// The number of words that are genscope's. Those after `run SCRIPT ... --` or `record ... --` reach the program as
/// they are.
int takeScriptArguments(std::span<char*> words, RunArguments& run) {
    const auto dashes = std::ranges::find(words, std::string_view("--"));
    const auto namesProgram = [](const char* word) { return isScript(programNamed(word)); };
    const std::string_view command = dashes == words.end() ? "" : words[1];
    if (command != "record" &&
        ((command != "run" && command != "session") || std::none_of(words.begin() + 2, dashes, namesProgram)))
        return static_cast<int>(words.size());
    run.scriptArguments.assign(dashes + 1, words.end());
    return static_cast<int>(dashes - words.begin());
}

void addTrace(CLI::App& command, TraceArguments& trace) {
    command.add_option("TRACE", trace.trace, "A .gstrace file, or a report's zip")->required();
    addInteger(command, "--branch", trace.branch,
               "The branch to read (default 0, or the one that the report is about)");
}

/// Becomes the engine, with the same arguments.
[[noreturn]] void handOver(char** argv) {
    const Path program = findEngine(*thisMachine());
    execv(program.c_str(), argv);
    throw std::system_error(errno, std::generic_category(), program);
}

int parseAndRun(int argc, char** argv, const Engine* own) {
    const auto engine = [&]() -> const Engine& {
        if (own == nullptr) handOver(argv);
        return *own;
    };
    CLI::App app("Steps LLM generation one forward call at a time, and records what each call did.", "genscope-cli");
    app.set_version_flag("--version", GENSCOPE_VERSION);
    app.require_subcommand(1);
    bool json = false;
    int status = kClean;
    const auto addCommand = [&](const char* name, const char* help, const std::function<int()>& action) -> CLI::App& {
        CLI::App& command = *app.add_subcommand(name, help);
        command.add_flag("--json", json, "Print one JSON object");
        return *command.callback([&status, action] { status = action(); });
    };
    RunArguments given;
    TraceArguments trace;
    DiffArguments compared;
    std::vector<std::string> files;
    ReportArguments reported;
    std::optional<int64_t> step;
    std::string hostName;
    const auto addHost = [&](CLI::App& command, const char* what) -> CLI::App& {
        command
            .add_option(
                "--ssh", hostName,
                fmt::format(
                    "{} on this host, which your ssh reaches. --python is then its own, and may start with a launcher",
                    what))
            ->type_name("HOST");
        return command;
    };
    const auto addHostOfTrace = [&](CLI::App& command) -> CLI::App& {
        addHost(command, "The trace is")
            .add_option("--python", trace.python, "That host's Python")
            ->type_name("PYTHON")
            ->needs("--ssh");
        return command;
    };
    // The host's Python is then the one that it runs everything with.
    const auto connect = [&](std::optional<std::string>& python) {
        if (app.get_subcommands().front()->count("--ssh") == 0) return;
        given.host = trace.host =
            std::make_shared<ssh::RemoteHost>(ssh::Address{hostName, python.value_or("")}, ssh::terminalPrompter());
        given.host->connect({});
        if (python) python = "";
    };

    CLI::App& running =
        addCommand("run", "Generate text, or run a script. With no MODEL, use the built-in demo model", [&] {
            given.flags = flagsGivenTo(*app.get_subcommand("run"));
            connect(given.python);
            if (!given.scriptArguments.empty()) given.load.model = programNamed(given.load.model);
            if (namesScript(given)) return runScript(given, json);
            if (!given.scriptArguments.empty()) throw InputError("--", "only a script takes arguments after it");
            refuseFlags(given, {"--compiled", "--no-compiled"}, "it applies only to a script");
            return given.python || given.host->isRemote() ? runInTarget(given, json) : engine().run(given, json);
        });
    addRunOptions(addHost(running, "Run the model or the script"), given);

    RecordArguments recorded;
    CLI::App& recording = *app.add_subcommand("record", "Record llama.cpp, or any program that loads its libraries");
    recording.add_option("-o,--output", recorded.trace, "The trace (default: the program's name, with .gstrace)")
        ->type_name("TRACE");
    recording.add_flag("--check", recorded.checks, "Exit as check does, if the program itself exits with 0");
    recording.footer("Put the program and its arguments after --, as in: record -- llama-server -m model.gguf");
    recording.callback([&] {
        recorded.words = given.scriptArguments;
        status = record(recorded);
    });

    CLI::App& serving = addCommand("session", "Serve genscope.open", [&] {
        given.flags = flagsGivenTo(*app.get_subcommand("session"));
        connect(given.python);
        if (!given.scriptArguments.empty()) given.load.model = programNamed(given.load.model);
        return serveSession(given);
    });
    addRunOptions(addHost(*serving.group(""), ""), given);
    serving.add_flag("--only-trace")->description("Take MODEL for a trace, whatever it is");

    CLI::App& showing = addCommand("show", "Print what a trace holds", [&] {
        connect(trace.python);
        return show(trace, step, json);
    });
    addTrace(addHostOfTrace(showing), trace);
    addInteger(showing, "--request", trace.request, "Show only this request of an inference server");
    addInteger(showing, "--step", step, "Print this one step in full");

    CLI::App& checking = addCommand("check", "Say which step went wrong, and why", [&] {
        connect(trace.python);
        if (trace.model && (trace.python || trace.host->isRemote() || isOfLlamaCpp(files[0])))
            return checkInPython(files, trace, json);
        return trace.model ? engine().check(files, trace, json) : check(files, trace, json);
    });
    addHost(checking, "The trace and --model are")
        .add_option("TRACE", files, "A .gstrace file, a report's zip, or the traces of one run")
        ->required();
    addInteger(checking, "--branch", trace.branch, "Check only this branch");
    checking.add_option("--model", trace.model,
                        "Also compare with a cache-free pass of this model; '' is the demo model");
    checking.add_option("--gguf", trace.gguf, "The GGUF file that llama.cpp ran, if it is not where the trace says")
        ->type_name("FILE")
        ->needs("--model");
    addPython(checking, trace.python, trace.trustsCode,
              "Run --model with this Python's transformers, and not with the engine");
    checking.add_option("--allow", trace.allowed, "Do not let this rule's errors affect the exit status")
        ->type_name("RULE")
        ->allow_extra_args(false);
    checking.add_option("--require", trace.required, "Exit 1 if this rule could not be checked")
        ->type_name("RULE")
        ->allow_extra_args(false);

    addDiffOptions(addHost(addCommand("diff", "Explain the difference between two traces, checkpoints or programs",
                                      [&] {
                                          connect(given.python);
                                          return diff(compared, given, json);
                                      }),
                           "Both are"),
                   compared, given);

    CLI::App& replaying = addCommand("replay", "Run a trace again, and say whether it reproduces",
                                     [&] { return engine().replay(trace, json); });
    addTrace(replaying, trace);
    replaying.add_option("--model", trace.model, "The model, if it is not where the trace says");

    CLI::App& reporting = addCommand("report", "Write a bug report", [&] {
        connect(trace.python);
        return report(trace, reported, json);
    });
    addTrace(addHostOfTrace(reporting), trace);
    addInteger(reporting, "--request", trace.request, "Report this request instead of the one with the first finding");
    reporting
        .add_option("-o,--output", reported.target,
                    "OUT.html for a page with the views, OUT.md for Markdown, or OUT.zip for both and the trace")
        ->required();
    reporting.add_option("--description", reported.description, "Open the report with these words")->type_name("TEXT");
    reporting.add_option("--step", reported.step, "Show this step, in place of the first finding's")->type_name("N");
    reporting.add_flag("--full", reported.full, "Include every request and branch, and the whole script");
    reporting.add_flag("--force", reported.force, kForceHelp);
    reporting.add_flag("--redact", reported.redact,
                       "Leave out the prompt, tokens, embeddings, paths and anything that could reveal them");

    addLoadOptions(addCommand("inspect", "List a model's layers and its bytes on each device, without loading it",
                              [&] {
                                  const LoadArguments& load = given.load;
                                  const bool isAsStored = !load.dtype && !load.devices && !load.tp && !load.plan;
                                  return isAsStored && isGguf(load.model)
                                             ? printModel(GgufReader{*given.host}.inspect(load.model), json)
                                             : engine().inspect(load, json);
                              }),
                   given.load);

    addCommand("doctor", "List devices and versions, and test the kernels against LibTorch",
               [&] { return engine().doctor(json); });

    CLI::App& tokenizing = addCommand("tokenize", "Turn text into ids, or ids into text", [&] {
        if (given.inputs.size() != 1) throw CLI::ValidationError("tokenize takes either one --prompt or one --ids");
        return engine().tokenize(given.load.model, given.inputs.front(), json);
    });
    tokenizing.add_option("MODEL", given.load.model, "The model; only its tokenizer.json is needed");
    addInput(tokenizing, given.inputs, Kind::Prompt, "--prompt", "TEXT", "Text");
    addInput(tokenizing, given.inputs, Kind::Ids, "--ids", "1,2,3", "Token ids");

    try {
        app.parse(takeScriptArguments({argv, argv + argc}, given), argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? kClean : kBadInput;
    }
    return status;
}

}  // namespace

int runCommandLine(int argc, char** argv, const Engine* engine) {
    if (const auto status = ssh::passOnPrompt(argc, argv)) return *status;
    // A limit on the size of files then fails the write, as a full disk does, and does not kill the program.
    std::signal(SIGXFSZ, SIG_IGN);
    try {
        const int status = parseAndRun(argc, argv, engine);
        if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "standard output");
        return status;
    } catch (const std::bad_alloc&) {
        std::fputs("error: out of memory\n", stderr);
        return kBadInput;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", printable(describeRefusal(error)).c_str());
        return kBadInput;
    }
}

}  // namespace genscope::cli
