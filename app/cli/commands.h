#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/target/host.h"

/// Each command prints its result and returns the exit status. Bad input throws.
namespace genscope::cli {

inline constexpr int kClean = 0;
inline constexpr int kFoundProblem = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kIncomplete = 3;
inline constexpr int kInterrupted = 130;

struct InputArgument {
    enum class Kind : std::uint8_t { Prompt, Chat, Ids, Embeddings, NextRow };

    Kind kind;
    std::string value;
};

/// What is not given comes from the trace that a run goes on from, or else from the defaults.
struct LoadArguments {
    std::string model;
    std::optional<std::string> dtype, devices, plan;
    std::optional<int64_t> tp;

    using PlanReader = std::function<std::map<std::string, std::string>(const std::string& file)>;
    LoadOptions over(LoadOptions options, const PlanReader& readPlan) const;
};

struct RunArguments {
    LoadArguments load;
    std::vector<InputArgument> inputs;
    std::optional<int64_t> maxNewTokens, maxCacheLen, prefillChunk, topK, seed;
    std::optional<double> temperature, topP, repetitionPenalty;
    std::optional<std::string> cache, from, trace, logits, system, python;
    std::string fault;
    std::vector<std::string> edits, tensors;
    std::optional<int64_t> branch;
    bool ignoreEos = false;
    std::optional<bool> usesGenerationConfig;
    bool force = false;
    bool trustsCode = false;
    std::optional<bool> verifies;
    std::optional<bool> compiles;
    std::vector<std::string> scriptArguments;
    std::vector<std::string> flags;    // all that were given, by name
    HostPointer host = thisMachine();  // of the model or the script
};

struct TraceArguments {
    std::string trace;
    std::optional<int64_t> branch, request;
    std::optional<std::string> model, python;
    std::string gguf;  // the file that llama.cpp ran
    bool trustsCode = false;
    std::vector<std::string> allowed, required;
    HostPointer host = thisMachine();  // of the trace and the model
};

struct DiffArguments {
    std::array<TraceArguments, 2> sides;
    std::vector<std::string> commands;
    std::optional<std::string> report;
    bool onlyFiles = false;
};

struct RecordArguments {
    std::vector<std::string> words;
    std::optional<std::string> trace;
    bool checks = false;
};

struct ReportArguments {
    std::string target, description;
    std::optional<int64_t> step;
    bool redact = false;
    bool full = false;
    bool force = false;
};

int show(const TraceArguments& arguments, std::optional<int64_t> step, bool json);
int check(const std::vector<std::string>& files, const TraceArguments& arguments, bool json);
/// `given` has the inputs for two checkpoints, and the Python that may run them.
int diff(const DiffArguments& arguments, const RunArguments& given, bool json);
/// Runs a program with llama.cpp's recorder. Gives that program's status.
int record(const RecordArguments& arguments);
/// Its layers, and their bytes on each device.
int printModel(const ModelInfo& model, bool json);
int report(const TraceArguments& arguments, const ReportArguments& given, bool json);

/// In a Python, or in a host's engine.
int runInTarget(const RunArguments& arguments, bool json);
int runScript(const RunArguments& arguments, bool json);
/// Answers genscope.open, on the channel that it has handed down.
int serveSession(const RunArguments& arguments);

/// The commands that run a model in the engine.
struct Engine {
    int (*run)(const RunArguments& arguments, bool json);
    int (*check)(const std::vector<std::string>& files, const TraceArguments& arguments, bool json);
    int (*replay)(const TraceArguments& arguments, bool json);
    int (*inspect)(const LoadArguments& arguments, bool json);
    int (*doctor)(bool json);
    int (*tokenize)(const std::string& model, const InputArgument& input, bool json);
};

/// Without an engine, those commands are handed to genscope-engine.
int runCommandLine(int argc, char** argv, const Engine* engine);

}  // namespace genscope::cli
