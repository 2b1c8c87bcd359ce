#pragma once

#include <utility>

#include "core/check/choice_log.h"
#include "core/sequences/ledger.h"
#include "core/trace/describe.h"
#include "core/trace/reader.h"
#include "core/trace/vocabulary.h"

namespace genscope {

/// The one way for a rule to put a token into its message, so that redaction knows which messages hold one.
class TokenQuoter {
public:
    explicit TokenQuoter(PieceOf pieceOf) : pieceOf_(std::move(pieceOf)) {}

    /// `token 12 ("fox")`, or "token 12" without a tokenizer.
    std::string quote(int64_t id);
    std::string quote(const Entry& entry) { return entry.isRow() ? "an embedding row" : quote(entry.id); }
    /// Empty if it is not known. Whoever asks is taken to quote it.
    std::string piece(int64_t id);
    /// Since it was last asked.
    bool takeQuoted() { return std::exchange(hasQuoted_, false); }

private:
    PieceOf pieceOf_;
    bool hasQuoted_ = false;
};

/// All that a rule may read. The step's `fault` and `edits` are not evidence.
struct Evidence {
    const StepRecord& step;
    const ModelInfo& model;
    const Ledger& ledger;
    TokenQuoter& quoter;
    std::function<std::string(int64_t)> nameOfEnded;  // for a request that the ledger has let go of
    const ChoiceLog& choices;

    const std::vector<FedSequence>& sequences() const { return ledger.sequences(); }
    /// By its place in the step's tensors.
    const Entry& fed(int64_t row, int64_t index) const {
        const FedSequence& sequence = sequences()[&step.sequenceAt(row, index) - step.sequences.data()];
        return sequence.at(index - sequence.begin);
    }
    /// " of row 2" in a batch, and nothing otherwise.
    std::string ofRow(int64_t row) const { return step.rows > 1 ? " of row " + std::to_string(row) : ""; }
    std::string of(const SequenceRecord& sequence) const { return describeOwner(step, sequence); }
    bool failedIn(int64_t layer) const { return step.error && step.error->layer == layer; }
};

/// What a rule has to say about one step.
struct Observation {
    // Each of these three is made of whole sentences.
    std::string facts;  // what was seen, and what was expected
    std::string cause;  // empty unless the evidence shows one
    std::string fix;
    std::optional<int64_t> layer;
    int64_t row = 0;
    std::vector<Mark> marks;
    std::optional<int64_t> since;     // an earlier step, if it took this one to be sure of it
    std::optional<int64_t> request;   // if it is not that of the row's first sequence
    std::string part;                 // if it is not the whole layer
    std::vector<SourcePlace> places;  // that are nearer to the fault than the step's caller
    bool isWhereThrown = false;       // the fault lies nearer to the step's exception than to its caller
    bool isWarning = false;
    bool isUnchecked = false;  // then the facts say what is lacking
    bool isSuspicion = false;  // a warning, which a reference turns into an error or clears
};

/// Why a rule was broken, and what to do about it. The cause is empty unless the evidence shows one.
struct Cause {
    std::string cause;
    std::string fix;
};

Observation withCause(Cause why, Observation observation);

/// "slot 3" or "slots 3–5"
std::string describeSlots(const Runs& slots);

/// Adds where the step lies, in the run and in the source.
Finding findingOf(const char* rule, Observation observation, const StepRecord& step, const ModelInfo& model);

/// Nothing if the rule holds.
using Outcome = std::optional<Observation>;

inline Outcome unchecked(std::string why) {
    return Observation{.facts = std::move(why), .isUnchecked = true};
}

inline bool foundError(const Outcome& outcome) {
    return outcome && !outcome->isUnchecked && !outcome->isWarning && !outcome->isSuspicion;
}

/// A rule says one thing of a step, so an error must win over a warning, and that over a doubt. The first wins a tie.
Outcome graver(Outcome first, Outcome second);

/// The gravest that `judge` gives for these, which it is asked about in order, up to the first error.
template <typename Items, typename Judge>
Outcome gravestOf(const Items& items, Judge judge) {
    Outcome gravest;
    for (const auto& item : items) {
        if (Outcome outcome = judge(item)) gravest = graver(std::move(gravest), std::move(outcome));
        if (foundError(gravest)) break;
    }
    return gravest;
}

/// The same over the step's sequences.
template <typename Judge>
Outcome gravestAmong(const Evidence& seen, Judge judge) {
    return gravestOf(seen.sequences(), [&](const FedSequence& sequence) {
        Outcome outcome = judge(sequence);
        if (outcome && !outcome->request) outcome->request = sequence.request;
        return outcome;
    });
}

/// A request that has returned.
struct ReturnedRequest {
    const Request& request;
    const ModelInfo& model;
    TokenQuoter& quoter;
};

/// What a witness showed of a model.
struct Heard {
    const Testimony& told;
    const ModelInfo& model;
    const TraceReader& trace;
};

/// The view that shows a finding best.
enum class RuleView : std::uint8_t { Cache, Masks, State, Placement, Inputs, Requests };

struct Rule {
    const char* name;
    const char* holdsWhen;
    RuleView view;
    std::vector<std::string> causes;              // rules whose findings explain this one's; "*" for any
    Outcome (*check)(const Evidence&) = nullptr;  // null for the rules that judge a reference's figures, and ranks
    Outcome (*checkAnswer)(const ReturnedRequest&) = nullptr;
    std::vector<std::string> witnesses;  // whose testimony it judges
    Outcome (*checkTestimony)(const Heard&) = nullptr;
    bool isSafeWhenRedacted =
        false;  // its messages speak only of shapes, slots, positions and devices, unless they quote a token
};

/// In the order in which they lead within a step: nearest the mistake first.
const std::vector<Rule>& allRules();
const Rule* findRule(std::string_view name);

/// Whether the one finding, if it is an error, accounts for the other.
bool explains(const Finding& cause, const Finding& effect);

/// Of an embedding's length over that of the model's own. Trained soft prompts are often a few times longer than
/// tokens, and a forgotten scaling is √width.
inline bool isUsualScale(double ratio) {
    constexpr double kMostRatio = 8;
    return ratio <= kMostRatio && ratio >= 1 / kMostRatio;
}

/// So many marks show the pattern, and keep a finding small.
inline constexpr size_t kMaxMarks = 256;

}  // namespace genscope
