#pragma once

#include "core/compare/diff.h"
#include "core/compare/operations.h"
#include "core/compare/settings.h"
#include "core/trace/describe.h"

/// From where two runs diverge to why: the setting, the tensor, the part, or the operation and its line.
namespace genscope {

/// How far two models' next-token distributions are apart, when both are fed the same tokens.
struct Drift {
    double klDivergence = 0;  // the mean, in nats
    double agreement = 0;     // the share of positions with the same top token
    int64_t positions = 0;
};

/// All that a comparison found. It needs neither trace any more.
struct Explanation {
    std::array<std::string, 2> names;
    TraceDiff diff;
    std::optional<Finding> cause;  // its step and places are those of the second run
    std::string opening;           // its facts, without the suspects that a surer cause replaces
    std::optional<SourcePlace> lineInFirst;
    std::vector<Difference> differences;
    std::optional<Drift> drift;
    std::array<TokenPieces, 2> pieces;    // of the tokens that `diff` holds
    std::vector<std::string> notes;       // on what was not compared, or not followed further
    std::vector<std::string> incomplete;  // the traces that may lack steps

    /// Nothing if nothing could be compared.
    std::optional<bool> diverges() const;
};

/// "The runs diverge at step 3, layer 2 [part-mismatch]." Empty without a cause that lies in a step.
std::string describeWhere(const Explanation& explanation);
/// The cause, or that `agreement` holds, or why nothing could be compared.
std::string headlineOf(const Explanation& explanation, const std::string& agreement = "The runs agree");
/// "The KL divergence is 0.0012, and the top token agrees at 98% of 48 positions."
std::string describeDrift(const Drift& drift);
/// A sentence, without its full stop.
std::string describeDifference(const Difference& difference);
/// A sentence for each of the first few of each kind, and one for all the weights that are only rounded.
std::vector<std::string> summariseDifferences(std::span<const Difference> differences);

Difference differenceOf(const WeightDifference& weight);
/// Makes that weight the cause.
void blame(Finding& cause, const WeightDifference& weight);
/// A cause that lies in no step.
Finding causeOf(const char* rule, std::string facts, std::string cause = "", std::string fix = "");

/// Goes down as far as two traces show, and further once it is given the operations that it asks for.
class Explainer {
public:
    /// `weights` stands for the traces' own fingerprints, if it is given.
    Explainer(const TraceReader& a, const TraceReader& b, bool expectsSameLength, const Progress& progress,
              std::optional<WeightComparison> weights = {});

    const Explanation& explanation() const { return told_; }
    /// Whether the same two in float32 could show an error, or an earlier one, that rounding hides here.
    bool mayBeSharpened() const;
    /// True if `sharp`, which has them in float32, is the one to go on with. Otherwise this one learns from it.
    bool yieldsTo(Explainer& sharp);
    /// What a second run of each would have to record. Nothing if that would add nothing.
    std::optional<std::array<OperationSlice, 2>> wanted() const;
    void addOperations(const OperationSlice& a, const OperationSlice& b);
    /// An error that a rule finds in the second run alone says more than the numbers that follow from it.
    void addFindings(const Verdict& a, const Verdict& b);

private:
    float noiseOfTypes() const;
    void listDifferences();
    void explainInput(Finding& cause) const;
    void explainNumbers(Finding& cause);
    void explainChoice(Finding& cause) const;
    void explainStop(Finding& cause) const;
    bool blameWeight(Finding& cause, const Stage& stage) const;
    void blameSetting(Finding& cause, const Stage& stage) const;
    std::string describeAttention(const Stage& stage);
    std::string describeLayersRun() const;
    PieceOf piecesOf(size_t side) const;
    std::optional<Request> requestAt(size_t side) const;

    std::array<const TraceReader*, 2> traces_;
    std::array<ModelContents, 2> contents_;
    std::optional<WeightComparison> weights_;
    Explanation told_;
    AttentionHints attention_;
    bool isCertain_ = false;     // of its cause, so that operations add only lines
    bool isOfRounding_ = false;  // the two agree in float32
};

}  // namespace genscope
