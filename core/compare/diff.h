#pragma once

#include "core/base/progress.h"
#include "core/compare/stages.h"
#include "core/trace/reader.h"

/// Where two traces diverge.
namespace genscope {

/// Where one trace computed a position.
struct Where {
    int64_t step = 0;
    int64_t row = 0;
    int64_t index = 0;
};

struct Divergence {
    enum class Kind : std::uint8_t { Input, Numbers, Failure, Choice, Stop };

    Kind kind = Kind::Numbers;
    int64_t step = 0;  // as A counts them
    int64_t row = 0;
    std::optional<int64_t> position;
    std::optional<int64_t> layer;
    std::string message;
    // A position that shows it clearly, in each trace. For a choice or a stop, it is the one that was chosen from.
    Where inA;
    Where inB;
    std::optional<WrongStage> stage;
};

/// One position of A beside its counterpart in B.
struct ComparedPosition {
    int64_t step = 0;
    int64_t row = 0;
    int64_t position = 0;
    int64_t idInA = kNoToken;
    int64_t idInB = kNoToken;
    int64_t stepInB = 0;
    std::vector<float> distances;  // by stage; empty once the two have been fed different tokens
};

struct TraceDiff {
    std::optional<Divergence> first;
    std::optional<Divergence> tie;  // where the tokens part for no more than rounding
    int64_t modelInA = 0;
    int64_t modelInB = 0;
    std::vector<ComparedPosition> positions;
    std::vector<Stage> stages;
    StageErrors errors;
    std::array<std::vector<int64_t>, 2> prompts;    // of the sequence in which they diverge, or else of the first
    std::array<std::vector<int64_t>, 2> sequences;  // the same with all that followed
    std::array<TopK, 2> predictions;                // the last that both made from the same tokens there
    int64_t onlyInA = 0;                            // positions that B does not reach
    int64_t onlyInB = 0;
    int64_t unfollowed = 0;  // in either, positions whose past the trace does not hold
    int64_t compared = 0;
    bool hasLayers = false;  // whether any layer's output was compared
    bool hasLogits = false;
    std::string whyNot;  // nothing at all could be compared, for this reason

    bool isWhole() const { return onlyInA == 0 && onlyInB == 0 && unfollowed == 0 && !tie && whyNot.empty(); }
};

struct DiffOptions {
    /// How far rounding or quantisation puts the weights of these two models apart.
    std::function<float(int64_t modelInA, int64_t modelInB)> weightError;
    /// The two are meant to be one program, so a loop that ends before the other's `generate` does has diverged.
    bool expectsSameLength = false;
};

/// Where they part, or that `agreement` holds and over how much, or why nothing could be compared.
std::string describeOutcome(const TraceDiff& comparison, const std::string& agreement, bool mayLackSteps);

/// A sentence for each kind of position or figure that was left out.
std::vector<std::string> describeUncompared(const TraceDiff& comparison);

/// Throws `InputError` if one is redacted or empty, or their models have other widths.
TraceDiff compareTraces(const TraceReader& a, const TraceReader& b, const Progress& progress = {},
                        const DiffOptions& options = {});

}  // namespace genscope
