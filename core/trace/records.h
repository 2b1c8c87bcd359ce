#pragma once

#include <string_view>

#include "core/trace/schema.h"  // which the build makes from schema.py

/// The rows that have columns of their own, and the questions that are often asked of a record.
namespace genscope {

/// Where a fed position came from; the values are the letters of `StepOutline::origins`.
enum class Origin : char {
    Prompt = 'p',
    Embedding = 'e',
    Generated = 'g',
    Padding = '_',
    Filler = '.',  // keeps a finished row in step with the rest of its batch
    Unknown = '?',
};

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
    bool isServed = false;  // by a server: then only the full record says what was fed, and where

    /// The positions of a row that it describes itself. A server's outline leaves them all to the full record.
    int64_t listed() const { return origins.empty() ? 0 : fed; }
    /// Whether these positions of a row may hold anything but padding and filler.
    bool feedsContent(int64_t row, Range places) const;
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

/// What one forward call leaves behind.
struct StepRecord : StepOutline, StepDetails {  // NOLINT(misc-multiple-inheritance): both are plain data
    bool isStandIn = false;                     // for a step that could not be read; never stored

    /// The one that holds that place of the row.
    const SequenceRecord& sequenceAt(int64_t row, int64_t index) const;
    /// Nothing unless logits were recorded at one of its positions.
    const RowRecord* outcomeOf(const SequenceRecord& sequence) const;
    int64_t chosenFor(const SequenceRecord& sequence) const;
    const FedEmbedding* findEmbedding(int64_t row, int64_t index) const;
    const LayerRecord* findLayer(int64_t layer) const;
    bool operator==(const StepRecord&) const = default;
};

struct Branch {
    int64_t id = 0;
    std::optional<int64_t> parent;
    int64_t firstStep = 0;
    std::string label;

    bool operator==(const Branch&) const = default;
};

/// Token ids and the bytes that they stand for.
using TokenPieces = std::map<int64_t, std::string>;

bool isGreedy(const Sampling& sampling);
/// Whether the trace has lost evidence, and so holds the findings that were made before.
bool storesVerdict(const SessionInfo& session);
const Placeholder* findPlaceholder(const SpecialTokens& tokens, int64_t id);
bool isEos(const ModelInfo& model, int64_t id);
bool hasLayerTaking(const ModelInfo& model, std::string_view mask);
int64_t lengthOf(const Segment& segment);

bool isMedia(const RequestAttachment& attachment);
bool wasChanged(const InputRecord& input);

/// Its length after the step.
inline int64_t endOf(const SequenceRecord& sequence) {
    return sequence.past + sequence.fed;
}
/// Whether it holds that place of its row.
inline bool covers(const SequenceRecord& sequence, int64_t index) {
    return Range{sequence.begin, sequence.begin + sequence.fed}.contains(index);
}

inline const Runs& runsOf(const MaskRecord& mask, int64_t row, int64_t query) {
    return mask.runs[row * mask.queries + query];
}
/// In the slots of the query's own sequence.
Runs slotsSeen(const MaskRecord& mask, int64_t row, int64_t query);
/// Whether it has a line for each query of each row, and a column for each slot up to the last one fed.
bool fits(const MaskRecord& mask, const StepOutline& step);
const KeyRead* findRead(const MaskRecord& mask, int64_t sequence);

bool isError(const Finding& finding);
bool covers(const Finding& finding, int64_t step);
void markIncomplete(Verdict& verdict, const std::string& why);

}  // namespace genscope
