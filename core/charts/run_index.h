#pragma once

#include <cmath>

#include "core/trace/reader.h"

namespace genscope {

/// The part of a row that continues one sequence.
struct RowPart {
    int64_t sequence = 0;
    int64_t row = 0;
    int64_t begin = 0;
    int64_t fed = 0;
    int64_t past = 0;
    std::optional<int64_t> fromRow;  // of the step before, if the rows were reordered
};

/// What the steps did for one request.
struct RequestResult {
    int64_t model = 0;
    int64_t lastStep = 0;
    bool failed = false;
    std::map<int64_t, std::vector<int64_t>> generated;  // by row
    std::map<int64_t, std::string> stops;               // likewise
};

/// How sure the model was at one row of a step. NaN where the trace does not say.
struct Prediction {
    float probability = NAN;  // of the token that came next. For one that the trace does not list, it is 0
    float entropy = NAN;      // in bits; a lower bound, since only the likeliest tokens are listed
};

struct StepFigures {
    float seconds = NAN;
    float cacheBytes = NAN;
};

/// What the views need of all the steps' full records, gathered while the checker reads them.
class RunIndex {
public:
    /// An inference server has too many requests to hold, so its steps count only once they are cut to one.
    void add(const StepRecord& step);
    /// Sets `requests` to those of the steps that were added.
    void readRequests(const TraceReader& trace);

    /// A row each, for a step that has not been added.
    std::vector<RowPart> partsOf(const StepOutline& step) const;
    int64_t irregularSteps() const { return std::ssize(irregular_); }
    bool hasReorders() const { return hasReorders_; }
    Prediction predictionAt(int64_t step, int64_t row) const;
    StepFigures figuresAt(int64_t step) const;
    RequestResult resultOf(const Request& request) const;

    std::vector<Request> requests;

private:
    struct Added {
        StepFigures figures;
        size_t firstRow = 0;  // among the predictions
    };

    void addFigures(const StepRecord& step);

    int64_t firstStep_ = 0;
    std::vector<Added> steps_;
    std::vector<Prediction> predictions_;
    std::vector<TopK> undecided_;  // by row: those of the last step, if it did not show its choice
    std::map<int64_t, std::vector<RowPart>> irregular_;  // by step, where the outline would mislead
    std::map<int64_t, RequestResult> results_;
    bool hasReorders_ = false;
    bool leftStepsOut_ = false;
};

}  // namespace genscope
