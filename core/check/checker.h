#pragma once

#include "core/base/progress.h"
#include "core/check/reference_gaps.h"
#include "core/check/rule.h"

namespace genscope {

/// Folds the rules over a trace's steps, as they arrive.
class Checker {
public:
    /// `sequenceSegments` are those appended just before the step, if the trace holds the whole sequence, and
    /// `requests` those that it is the first to serve.
    /// Returns whether the step began a new finding.
    bool add(const std::shared_ptr<const StepRecord>& step, const ModelInfo& model,
             std::span<const Segment> sequenceSegments, std::span<const Request> requests, const PieceOf& pieceOf = {},
             const std::function<std::string(int64_t)>& nameOfEnded = {});
    /// The same for the next step of `trace`, which holds the rest.
    bool add(const TraceReader& trace, const std::shared_ptr<const StepRecord>& step);

    /// Adds the steps of `trace` from the first one not yet seen up to `end`. Returns whether any began a finding.
    bool catchUp(const TraceReader& trace, int64_t end, const Progress& progress = {});
    int64_t stepsSeen() const { return stepsSeen_; }

    /// With what `gaps` show, if a reference was run. `ofGivenModel` says that the user has just asked for them.
    Verdict verdict(const TraceReader& trace, std::span<const ReferenceGap> gaps, bool ofGivenModel = false) const;
    Verdict verdict() const;

private:
    /// A request that a reference could judge.
    struct Judgeable {
        int64_t model = 0;
        int64_t telling = 0;  // its second step, since the first reads no cache, or else its only one
        bool hasSeveral = false;
        bool isCompiled = false;
    };

    void noteUnjudged(const TraceReader& trace, const ReferenceCoverage& coverage, bool ofGivenModel,
                      Verdict& verdict) const;
    bool note(const Rule& rule, Observation observation, const Evidence& seen, bool quotes);
    void judgeAnswers(const TraceReader& trace, Verdict& verdict) const;

    Ledger ledger_;
    Verdict found_;
    std::map<int64_t, ChoiceLog> choices_;                                  // by model
    std::map<int64_t, int64_t> lastStepOf_;                                 // by model
    std::map<std::tuple<const Rule*, int64_t, std::string>, size_t> open_;  // the latest by rule, model and severity
    std::map<int64_t, int64_t> lastStepFor_;                                // by request, of those that a call made
    std::map<int64_t, Judgeable> judgeable_;                                // by request
    std::set<int64_t> compiled_;                                            // steps that only a reference can judge
    int64_t stepsSeen_ = 0;
    int64_t standIns_ = 0;
};

/// All the rules over one branch of one trace, with the reference figures that it holds unless others are given.
/// A trace that was redacted or cut out gives the findings that it stores. core/session judges a whole run.
Verdict checkTrace(const TraceReader& trace, const std::optional<std::vector<ReferenceGap>>& gaps = {},
                   const Progress& progress = {});

/// The first error, or else the first warning, or null.
const Finding* leadingFinding(const Verdict& verdict);

/// Without the findings about other requests.
Verdict verdictOn(Verdict verdict, const std::set<int64_t>& requests);

}  // namespace genscope
