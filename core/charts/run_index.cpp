#include "core/charts/run_index.h"

namespace genscope {

void RunIndex::add(const StepRecord& step) {
    leftStepsOut_ = leftStepsOut_ || step.isServed;
    if (step.isServed) return;
    std::vector<RowPart> parts;
    bool isRegular = std::ssize(step.sequences) == step.rows;
    for (const SequenceRecord& sequence : step.sequences) {
        const auto from = step.rowRecords.empty() ? std::nullopt : step.rowRecords[sequence.row].parent;
        parts.push_back({sequence.id, sequence.row, sequence.begin, sequence.fed, sequence.past, from});
        isRegular = isRegular && sequence.past == step.past && !from;
        hasReorders_ = hasReorders_ || from;
        if (!sequence.request) continue;
        RequestResult& result = results_[*sequence.request];
        result.model = step.model;
        result.lastStep = step.step;
        result.failed = step.failed;
        const int64_t last = sequence.begin + sequence.fed - 1;
        const RowRecord* outcome = step.outcomeOf(sequence);
        // A hand-written loop shows a choice only by feeding it.
        if (const int64_t chosen = step.chosenFor(sequence); chosen != kNoToken) {
            result.generated[sequence.row].push_back(chosen);
        } else if (!step.choseAny() && sequence.fed > 0 && !step.failed &&
                   step.originAt(sequence.row, last) == Origin::Generated) {
            result.generated[sequence.row].push_back(step.idAt(sequence.row, last));
        }
        if (outcome != nullptr && !outcome->stop.empty()) result.stops[sequence.row] = outcome->stop;
    }
    if (!isRegular) irregular_[step.step] = std::move(parts);
}

void RunIndex::readRequests(const TraceReader& trace) {
    requests = leftStepsOut_ ? std::vector<Request>() : trace.requests();
    if (!leftStepsOut_) return;
    for (const auto& entry : results_) {
        if (auto request = trace.request(entry.first)) requests.push_back(std::move(*request));
    }
}

std::vector<RowPart> RunIndex::partsOf(const StepOutline& step) const {
    if (const auto found = irregular_.find(step.step); found != irregular_.end()) return found->second;
    std::vector<RowPart> parts;
    parts.reserve(step.rows);
    for (int64_t row = 0; row < step.rows; ++row) parts.push_back({row, row, 0, step.fed, step.past});
    return parts;
}

RequestResult RunIndex::resultOf(const Request& request) const {
    const auto found = results_.find(request.id);
    return found == results_.end() ? RequestResult{.lastStep = request.step} : found->second;
}

}  // namespace genscope
