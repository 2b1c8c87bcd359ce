#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/shape.h"

/// What a trace says once: its options, models and inputs. docs/trace-format.md describes every field.
namespace genscope {

/// Names of the kinds of mask, which are transformers' layer types.
inline constexpr const char* kFullAttention = "full_attention";
inline constexpr const char* kSlidingAttention = "sliding_attention";
inline constexpr const char* kRecurrent = "linear_attention";

/// The settings of generation_config.json that rule tokens out. They act as transformers' processors of the same names.
struct TokenLimits {
    std::optional<double> minP;  // only when sampling
    std::optional<int64_t> noRepeatNgramSize;
    std::optional<int64_t> minNewTokens;
    std::optional<int64_t> minLength;
    std::vector<std::vector<int64_t>> badWords;
    std::vector<int64_t> suppressed;
    std::vector<int64_t> suppressedAtBegin;

    bool operator==(const TokenLimits&) const = default;
};

/// Greedy unless one of the first three is set.
struct Sampling {
    std::optional<double> temperature;
    std::optional<int64_t> topK;
    std::optional<double> topP;
    int64_t seed = 0;
    std::optional<double> repetitionPenalty;  // applies to greedy decoding too
    TokenLimits limits;

    bool isGreedy() const { return temperature == 0.0 || (!temperature && !topK && !topP); }
    bool operator==(const Sampling&) const = default;
};

/// How a model is loaded. Empty values ask for the defaults.
struct LoadOptions {
    std::string dtype;
    std::vector<std::string> devices;
    int64_t tensorParallel = 1;
    std::map<std::string, std::string> plan;

    bool operator==(const LoadOptions&) const = default;
};

/// How a loaded model is stepped.
struct RunOptions {
    std::string cache = "dynamic";
    std::optional<int64_t> maxCacheLength;
    std::optional<int64_t> prefillChunk;
    int64_t maxNewTokens = 100;
    bool ignoreEos = false;
    Sampling sampling;
    std::optional<int64_t> maxLength;  // of the whole sequence

    bool operator==(const RunOptions&) const = default;
};

inline constexpr const char* kLatestSteps = "latest";
inline constexpr const char* kSomeRequests = "requests";

/// The step that a report is about.
struct ReportFocus {
    int64_t branch = 0;
    int64_t step = 0;

    bool operator==(const ReportFocus&) const = default;
};

struct SessionInfo {
    std::string writer;
    std::map<std::string, std::string> versions;
    LoadOptions load;
    RunOptions run;
    bool holdsSequence = false;  // the segments and the chosen tokens are all that the loop should feed
    bool redacted = false;
    std::string command;               // of the program that was recorded
    std::optional<int64_t> rank;       // among the processes of a distributed run
    std::string group;                 // the same for the ranks that work together
    std::string script;                // the recorded program's source
    std::string keeps;                 // kLatestSteps or kSomeRequests, if its steps need not start at 0
    std::string runId;                 // the same for all the processes of one run
    std::optional<int64_t> part;       // the N of NAME.N.gstrace, if another process had the plain name
    std::optional<int64_t> ranks;      // that a launcher started, each of which writes a trace
    std::vector<std::string> options;  // that `record` was given
    bool verifies = false;             // the reference was asked for by name
    std::optional<ReportFocus> focus;

    /// Whether it has lost evidence, and so holds the findings that were made before.
    bool storesVerdict() const { return redacted || keeps == kSomeRequests; }
    bool operator==(const SessionInfo&) const = default;
};

/// What a writer adds when it closes a trace in order.
struct Ending {
    std::vector<std::string> remarks;  // those that belong to no step
    std::vector<std::string> lost;     // why steps of the program are not in the trace
    std::optional<int64_t> traces;     // that the run had written by then
    bool isIdle = false;               // a worker waits for work, and takes this back if any comes

    bool operator==(const Ending&) const = default;
};

struct DeviceInfo {
    std::string name;
    std::string description;
    bool simulated = false;

    bool operator==(const DeviceInfo&) const = default;
};

/// The weights that one device holds of a layer.
struct Holding {
    std::string device;
    int64_t bytes = 0;

    bool operator==(const Holding&) const = default;
};

/// One part of a layer: attention, mamba, mamba2, mlp or moe.
struct ModuleInfo {
    std::string kind;
    std::string name;
    std::map<std::string, int64_t> sizes;

    bool operator==(const ModuleInfo&) const = default;
};

struct LayerInfo {
    std::string name;
    std::string mask;  // the kind that it takes; empty for a layer that treats each position alone
    std::optional<int64_t> window;
    std::vector<ModuleInfo> blocks;
    std::vector<Holding> weights;
    bool mayHaveWindow = false;    // nothing says whether it is meant to see all of its past
    std::optional<int64_t> chunk;  // the length of the blocks within which it attends

    bool operator==(const LayerInfo&) const = default;
};

/// A token that holds the place of an image, a video or audio in a prompt.
struct Placeholder {
    std::string kind;
    int64_t id = 0;
    bool isDeclared = false;  // by the configuration, and not only by its spelling

    bool operator==(const Placeholder&) const = default;
};

/// What a chat template writes around its turns.
struct ChatForm {
    std::optional<int64_t> endOfTurn;  // the special token after a reply
    bool startsWithBos = false;
    std::string afterUser;              // the text that closes a user's turn
    std::string generationPrompt;       // and the text that then opens the reply
    std::vector<std::string> specials;  // the spellings of its special tokens

    bool operator==(const ChatForm&) const = default;
};

/// From a model's configuration, and the tokenizer beside its weights.
struct SpecialTokens {
    std::optional<int64_t> bos;
    std::optional<int64_t> pad;
    std::optional<int64_t> eos;  // the tokenizer's
    std::vector<Placeholder> placeholders;
    std::optional<ChatForm> chat;
    bool addsBos = false;  // the tokenizer does, unless it is told not to

    const Placeholder* findPlaceholder(int64_t id) const;
    bool operator==(const SpecialTokens&) const = default;
};

/// A model's head, beside its embeddings and its checkpoint.
struct HeadRecord {
    bool equalsEmbedding = false;
    int64_t inCheckpoint = 0;  // different matrices of its shape
    int64_t inModel = 0;       // likewise

    bool operator==(const HeadRecord&) const = default;
};

struct ModelInfo {
    std::string name;
    std::string path;
    std::string family;
    std::string dtype;
    std::string positions;  // "learned", "rotary" or "none"
    int64_t positionAxes = 1;
    int64_t width = 0;
    int64_t vocabulary = 0;
    std::optional<int64_t> context;
    int64_t parameters = 0;
    double embeddingNorm = 0;
    std::vector<int64_t> eosIds;
    std::vector<DeviceInfo> devices;
    std::vector<Holding> embeddingWeights;
    std::vector<Holding> headWeights;
    std::vector<LayerInfo> layers;
    std::vector<std::string> notes;
    SpecialTokens tokens;
    bool hasEncoder = false;
    std::optional<HeadRecord> head;
    std::string imageMarker;     // the argument that lets the tokens of an image see one another
    std::vector<int64_t> ranks;  // of the processes that each hold a shard of it
    std::string weightsDigest;   // of a sample of its weights; empty unless the engine loaded it
    std::string weightsHash;     // of all of them, likewise

    bool isEos(int64_t id) const;
    bool hasLayerTaking(std::string_view mask) const;
    bool operator==(const ModelInfo&) const = default;
};

/// A piece of input: text with its ids, ids alone, or embedding rows.
struct Segment {
    enum class Kind : std::uint8_t { Text, Ids, Embeddings };

    Kind kind = Kind::Ids;
    int64_t row = 0;
    std::string text;
    std::string source;  // the file that the embeddings came from
    std::vector<int64_t> ids;
    FloatArray embeddings;  // [length, width]
    std::string role;       // of the chat turn that it is a part of, if it is

    int64_t length() const;
    bool operator==(const Segment&) const = default;
};

/// Token ids and the bytes that they stand for.
using TokenPieces = std::map<int64_t, std::string>;

struct Branch {
    int64_t id = 0;
    std::optional<int64_t> parent;
    int64_t firstStep = 0;
    std::string label;

    bool operator==(const Branch&) const = default;
};

}  // namespace genscope
