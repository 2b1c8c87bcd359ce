#pragma once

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
    RequestResult resultOf(const Request& request) const;

    std::vector<Request> requests;

private:
    std::map<int64_t, std::vector<RowPart>> irregular_;  // by step, where the outline would mislead
    std::map<int64_t, RequestResult> results_;
    bool hasReorders_ = false;
    bool leftStepsOut_ = false;
};

}  // namespace genscope
