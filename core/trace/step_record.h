#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/shape.h"
#include "core/trace/session_info.h"

/// What one forward call leaves behind. docs/trace-format.md describes every field.
namespace genscope {

/// Stands in `ids` for an embedding row, and in `chosen` where no token was chosen.
inline constexpr int64_t kNoToken = -1;

/// Where a fed position came from; the values are the letters of `StepOutline::origins`.
enum class Origin : char {
    Prompt = 'p',
    Embedding = 'e',
    Generated = 'g',
    Padding = '_',
    Filler = '.',  // keeps a finished row in step with the rest of its batch
    Unknown = '?',
};

/// See kernels/summaries.h. All zeros digest to 0.
enum class Digest : std::uint64_t {};
std::string formatDigest(Digest digest);

/// The part of a step that is small enough to hold for a whole trace.
struct StepOutline {
    int64_t branch = 0;
    int64_t step = 0;
    int64_t model = 0;
    std::optional<int64_t> cache;
    int64_t rows = 0;
    int64_t past = 0;
    int64_t fed = 0;
    bool failed = false;
    double seconds = 0;
    std::vector<std::string> origins;
    IntArray ids;
    IntArray positions;
    std::vector<int64_t> slots;
    std::vector<int64_t> chosen;
    bool isServed = false;  // by an engine: then only the full record says what was fed, and where

    Origin originAt(int64_t row, int64_t index) const {
        return origins.empty() ? Origin::Unknown : static_cast<Origin>(origins[row][index]);
    }
    /// The first codebook's, if there are several.
    int64_t idAt(int64_t row, int64_t index) const;
    /// Nothing if the step was not given that many positions.
    std::optional<int64_t> positionAt(int64_t row, int64_t index, int64_t axis = 0) const;
    int64_t positionAxes() const { return positions.shape.size() == 3 ? positions.shape[0] : 1; }
    bool choseAny() const;

    bool operator==(const StepOutline&) const = default;
};

/// The likeliest tokens, best first.
struct TopK {
    std::vector<int64_t> ids;
    std::vector<float> logits;
    std::vector<float> probabilities;

    bool operator==(const TopK&) const = default;
};

/// What a logits processor gave for a padded row, beside what it gives for the row alone.
struct PaddingEffect {
    std::string processor;
    int64_t token = kNoToken;  // whose score differs most
    int64_t best = kNoToken;
    int64_t bestAlone = kNoToken;

    bool operator==(const PaddingEffect&) const = default;
};

struct RowRecord {
    std::string request;
    std::optional<int64_t> parent;       // the row of the cache's last step that this one continues, if not the same
    std::optional<int64_t> choiceIndex;  // the fed position whose logits these are
    TopK top;
    TopK processed;
    std::string stop;                // "eos", "length" or empty
    std::vector<int64_t> likeliest;  // the best token after each of the positions just before `choiceIndex`
    std::vector<int64_t> recent;     // the last tokens that the loop holds for a beam or a draft, up to the last fed
    std::optional<PaddingEffect> paddingEffect;

    bool operator==(const RowRecord&) const = default;
};

/// The part of a row that continues one sequence. Its slots count that sequence's positions, wherever they are stored.
struct SequenceRecord {
    int64_t id = 0;
    std::optional<int64_t> parent;  // the sequence whose first `past` positions it starts with, if not itself
    std::optional<int64_t> request;
    int64_t row = 0;
    int64_t begin = 0;  // in the row
    int64_t fed = 0;
    int64_t past = 0;
    bool guessed = false;              // nothing that it computed showed what it continues
    bool overwrites = false;           // the caller sent it to slots that held later positions
    std::optional<RowRecord> outcome;  // if its row's is another sequence's
    std::optional<int64_t> chosen;     // likewise. Of several that were accepted, the last

    int64_t end() const { return past + fed; }
    bool covers(int64_t index) const { return Range{begin, begin + fed}.contains(index); }
    bool operator==(const SequenceRecord&) const = default;
};

struct FedEmbedding {
    int64_t row = 0;
    int64_t index = 0;
    std::optional<int64_t> segment;
    std::optional<int64_t> segmentRow;
    Digest digest{};
    float norm = 0;
    bool computed = false;         // made by a part of the model, such as a vision tower, and not injected
    std::optional<int64_t> token;  // that the model was given in its place

    bool operator==(const FedEmbedding&) const = default;
};

/// The kinds of key that a query can see though they are not its sequence's.
inline constexpr const char* kUnwritten = "unwritten";
inline constexpr const char* kForeign = "foreign";
inline constexpr const char* kRepeated = "repeated";
inline constexpr const char* kUnknownKey = "unknown";

/// Those of one kind, as the first query that saw any did.
struct StrayKeys {
    std::string kind;
    int64_t query = 0;            // counted from the sequence's first in this step
    Runs places;                  // among the keys that attention was handed
    std::optional<int64_t> step;  // that wrote the first of them

    bool operator==(const StrayKeys&) const = default;
};

/// How the keys that attention was handed differ from what one sequence has written.
struct KeyRead {
    int64_t sequence = 0;  // an index into StepRecord::sequences
    Runs written;          // where its new keys lay among them
    Runs lost;             // its slots that were not among them
    Runs rotated;          // its slots with the same value and another key
    Runs altered;          // its slots with another value
    double drift = 0;      // how far those moved, over how far its rows lie from one another
    std::vector<StrayKeys> strays;

    bool operator==(const KeyRead&) const = default;
};

/// Key 0 of the mask stands for slot `firstKey`. `runs` has an entry for each row and query.
struct MaskRecord {
    std::string kind;
    int64_t rows = 0;
    int64_t queries = 0;
    int64_t keys = 0;
    int64_t firstKey = 0;
    std::vector<std::vector<Range>> runs;
    std::string implied;         // if attention was given no mask: how it aligned the queries instead
    std::vector<KeyRead> reads;  // for the sequences whose keys were not simply all there, in order

    const std::vector<Range>& runsOf(int64_t row, int64_t query) const { return runs[row * queries + query]; }
    /// In the slots of the query's own sequence.
    Runs slotsSeen(int64_t row, int64_t query) const;
    /// Whether it has a line for each query of each row, and a column for each slot up to the last one fed.
    bool fits(const StepOutline& step) const;
    const KeyRead* findRead(int64_t sequence) const;
    bool operator==(const MaskRecord&) const = default;
};

/// Something that came with a prompt: an image, audio, an encoder's input, an adapter or a soft prompt.
struct RequestAttachment {
    std::string name;  // of the argument that held it
    Shape shape;
    std::optional<Digest> digest;
    std::string kind;               // "image", "video", "audio", "source", "soft_prompt", "prefix", "adapter" or empty
    std::optional<int64_t> places;  // the placeholders that it needs

    bool isMedia() const { return kind == "image" || kind == "video" || kind == "audio"; }
    bool operator==(const RequestAttachment&) const = default;
};

/// What an encoder gave for one row.
struct SourceRecord {
    int64_t length = 0;
    std::optional<Runs> padding;  // by the encoder's mask, if its call was seen
    Runs unmasked;                // pad tokens that the encoder attended to

    bool operator==(const SourceRecord&) const = default;
};

/// Keys that were computed from another output of the encoder.
struct StaleKeys {
    int64_t row = 0;
    std::optional<int64_t> step;  // that first had them

    bool operator==(const StaleKeys&) const = default;
};

/// The cross-attention of the layers that read alike. The keys of its mask are positions of the source.
struct CrossRead {
    std::vector<int64_t> layers;
    MaskRecord mask;
    std::vector<StaleKeys> stale;

    bool operator==(const CrossRead&) const = default;
};

/// The last `masked_scatter` of rows into a prompt before a step.
struct Scatter {
    int64_t places = 0;
    int64_t rows = 0;

    bool operator==(const Scatter&) const = default;
};

/// The first dropout that a step applied.
struct Dropout {
    double rate = 0;
    std::optional<int64_t> layer;
    bool inKernel = false;  // it was an argument of an attention kernel
    bool training = false;  // some part of the model is in training mode

    bool operator==(const Dropout&) const = default;
};

struct InputRecord {
    std::string path;
    Shape shape;
    std::string dtype;
    std::string device;
    int64_t bytes = 0;
    std::optional<Digest> before;
    std::optional<Digest> after;

    bool wasChanged() const { return before && after && before != after; }

    bool operator==(const InputRecord&) const = default;
};

struct TransferRecord {
    std::string what;
    std::string from;
    std::string to;
    int64_t bytes = 0;
    int64_t layer = 0;  // -1 before the first layer; the layer count for the head

    bool operator==(const TransferRecord&) const = default;
};

struct KvRecord {
    std::string kind;  // "dynamic", "static", "ring" or "none"
    std::string dtype;
    Shape keyProjection;              // [rows, fed, heads, head_dim]
    Shape valueProjection;            // likewise
    Shape shape;                      // [rows, heads, slots, head_dim], after the step
    std::optional<int64_t> capacity;  // of a static cache, in positions
    int64_t lengthBefore = 0;
    int64_t lengthAfter = 0;
    std::vector<Range> written;
    int64_t bytes = 0;

    bool operator==(const KvRecord&) const = default;
};

struct StateRecord {
    std::string dtype;
    Shape shape;
    Shape convolutionShape;
    int64_t length = 0;
    std::vector<int64_t> padding;
    std::vector<Digest> before;
    std::vector<Digest> after;
    std::vector<Digest> rebuilt;  // stands in for the last step's `after`, if a replay of it rounded differently
    FloatArray norm;              // [rows, heads]
    FloatArray change;            // [rows, heads]
    int64_t bytes = 0;
    bool dropped = false;  // it was handed a used state, and a cache position of 0 that makes it start anew

    bool operator==(const StateRecord&) const = default;
};

struct ShardRecord {
    std::string device;
    std::vector<int64_t> inputs;  // indices into StepRecord::inputs
    std::optional<KvRecord> kv;
    std::optional<StateRecord> state;

    bool operator==(const ShardRecord&) const = default;
};

struct LayerRecord {
    static constexpr int64_t kProjections = 4;

    int64_t layer = 0;
    std::optional<int64_t> mask;  // an index into StepRecord::masks
    std::vector<ShardRecord> shards;
    FloatArray projection;  // [rows, fed, kProjections]
    FloatArray norm;        // [rows, fed]
    int64_t nonFinite = 0;
    Shape outputShape;  // if it was not one vector for each position fed

    bool operator==(const LayerRecord&) const = default;
};

/// A variable of the frame that threw.
struct NamedTensor {
    std::string name;
    Shape shape;
    std::string dtype;
    std::string device;
    bool inStatement = false;
    std::vector<int64_t> extremes;  // the least and the greatest, if it holds integers
    std::string flaw;               // "emptied" for a row that is all -inf, "infinite" or "nan"

    bool operator==(const NamedTensor&) const = default;
};

/// An attribute that an object does not have.
struct MissingName {
    std::string owner;  // its class
    std::string name;
    std::string library;  // that the class comes from
    std::string version;
    std::vector<std::string> nearest;

    bool operator==(const MissingName&) const = default;
};

/// A table from which the rotary encoding is made.
struct Frequencies {
    std::string name;
    bool isBlank = false;  // all zeros, or not finite
    std::vector<float> values;
    std::vector<float> configured;

    bool operator==(const Frequencies&) const = default;
};

struct StepError {
    std::string message;
    std::optional<int64_t> layer;
    std::string function;
    std::string statement;
    std::vector<NamedTensor> tensors;
    std::optional<MissingName> missing;
    std::string owner;    // the class whose method `function` is
    bool isStop = false;  // the program raised it on purpose, to cut the call short

    bool operator==(const StepError&) const = default;
};

/// New entries of a sequence's block table, from place `first` on.
struct TableChange {
    int64_t sequence = 0;  // an index into StepRecord::sequences
    int64_t first = 0;
    std::vector<int64_t> blocks;

    bool operator==(const TableChange&) const = default;
};

struct BlockCopy {
    std::optional<int64_t> from;  // none if the block is cleared
    int64_t to = 0;

    bool operator==(const BlockCopy&) const = default;
};

/// The attention layers that share their block tables. Slot `s` lies in block `s / blockSize`.
struct PagedKeys {
    std::vector<int64_t> layers;
    int64_t blockSize = 0;
    std::vector<int64_t> slots;  // that each fed position was stored in; -1 for none
    std::vector<TableChange> changes;
    std::vector<BlockCopy> copies;  // before the step
    std::vector<int64_t> loaded;    // blocks that were filled from outside the engine, for a sequence that starts here

    bool operator==(const PagedKeys&) const = default;
};

/// The recurrent layers that share their slots, with an entry for each sequence.
struct PagedStates {
    std::vector<int64_t> layers;
    std::vector<int64_t> slots;
    std::vector<Digest> before;  // 0 if the step starts from nothing
    std::vector<Digest> after;

    bool operator==(const PagedStates&) const = default;
};

/// What a step of a serving engine did in its pool. Such a step has one row.
struct PoolRecord {
    std::vector<PagedKeys> keys;
    std::vector<PagedStates> states;
    std::vector<int64_t> released;  // the ids of the sequences that have ended or been preempted since the last step
    std::vector<int64_t> ended;     // those of them that will not go on

    bool operator==(const PoolRecord&) const = default;
};

/// What an attention kernel is told: each query sees up to the last of its sequence's `lengths` keys.
struct KernelMask {
    std::string kind;
    std::vector<int64_t> lengths;
    std::optional<int64_t> window;

    bool operator==(const KernelMask&) const = default;
};

/// Each is [sequences, tokens].
struct Tops {
    FloatArray ids, logits, probabilities;

    bool operator==(const Tops&) const = default;
};

/// A serving engine's step as it is stored. A reader turns it into the record's other fields.
struct BatchColumns {
    std::vector<int64_t> ids, positions;
    std::string origins;
    // The rest may be left out, where the record has sequences, masks and layers of its own.
    std::vector<int64_t> requests, starts, pasts, chosen;
    Tops top;
    std::vector<KernelMask> masks;
    std::vector<int64_t> layerMasks;
    std::string device;

    bool operator==(const BatchColumns&) const = default;
};

struct StepRecord : StepOutline {
    std::string fault;
    std::vector<std::string> edits;
    std::string source;
    bool restarted = false;        // the loop was entered anew, with a filled cache
    std::optional<int64_t> reach;  // how far into the padded sequence the loop meant to get
    std::string seesAhead;         // why queries may see later keys, if the model is built to let them
    bool needsReference = false;   // it was compiled, so nothing else can judge it
    std::map<std::string, std::string> settings;
    std::vector<std::string> remarks;
    std::optional<Sampling> sampling;
    std::vector<RowRecord> rowRecords;
    std::vector<SequenceRecord> sequences;  // they tile the rows, in order
    IntArray appliedPositions;              // [rows, fed], if they were not those given; -1 where not known
    IntArray keyPositions;                  // [rows, fed], if the keys were turned by others than their queries
    std::vector<FedEmbedding> embeddings;   // in order of row and index
    std::vector<MaskRecord> masks;
    std::vector<RequestAttachment> attachments;  // that the model was given for this step
    std::vector<std::string> sideInputs;         // the decoder's inputs that say more than its tokens do
    std::vector<SourceRecord> sources;           // for each row
    std::vector<CrossRead> cross;
    std::optional<Dropout> dropout;
    std::optional<Scatter> scatter;
    std::vector<Frequencies> frequencies;  // if they are new, or have changed
    std::vector<InputRecord> inputs;
    std::vector<TransferRecord> transfers;
    std::vector<LayerRecord> layers;  // those that the step reached
    std::optional<PoolRecord> pool;
    std::optional<BatchColumns> batch;  // only on the way to and from the file
    std::optional<StepError> error;
    bool isStandIn = false;  // for a step that could not be read; never stored

    /// The one that holds that place of the row.
    const SequenceRecord& sequenceAt(int64_t row, int64_t index) const;
    /// Nothing unless logits were recorded at one of its positions.
    const RowRecord* outcomeOf(const SequenceRecord& sequence) const;
    int64_t chosenFor(const SequenceRecord& sequence) const;
    const FedEmbedding* findEmbedding(int64_t row, int64_t index) const;
    const LayerRecord* findLayer(int64_t layer) const;
    bool operator==(const StepRecord&) const = default;
};

}  // namespace genscope
