#include "core/charts/lineage.h"

namespace genscope {

void Lineage::add(const StepRecord& step) {
    leftStepsOut_ = leftStepsOut_ || step.isServed;
    if (step.isServed) return;
    std::vector<Strand> strands;
    bool isRegular = std::ssize(step.sequences) == step.rows;
    for (const SequenceRecord& sequence : step.sequences) {
        const auto from = step.rowRecords.empty() ? std::nullopt : step.rowRecords[sequence.row].parent;
        strands.push_back({sequence.id, sequence.row, sequence.begin, sequence.fed, sequence.past, from});
        isRegular = isRegular && sequence.past == step.past && !from;
        hasReorders_ = hasReorders_ || from;
        if (!sequence.request) continue;
        Service& service = services_[*sequence.request];
        service.model = step.model;
        service.lastStep = step.step;
        service.failed = step.failed;
        const int64_t last = sequence.begin + sequence.fed - 1;
        const RowRecord* outcome = step.outcomeOf(sequence);
        // A hand-written loop shows a choice only by feeding it.
        if (const int64_t chosen = step.chosenFor(sequence); chosen != kNoToken) {
            service.generated[sequence.row].push_back(chosen);
        } else if (!step.choseAny() && sequence.fed > 0 && !step.failed &&
                   step.originAt(sequence.row, last) == Origin::Generated) {
            service.generated[sequence.row].push_back(step.idAt(sequence.row, last));
        }
        if (outcome != nullptr && !outcome->stop.empty()) service.stops[sequence.row] = outcome->stop;
    }
    if (!isRegular) irregular_[step.step] = std::move(strands);
}

void Lineage::readRequests(const TraceReader& trace) {
    requests = leftStepsOut_ ? std::vector<Request>() : trace.requests();
    if (!leftStepsOut_) return;
    for (const auto& entry : services_) {
        if (auto request = trace.request(entry.first)) requests.push_back(std::move(*request));
    }
}

std::vector<Strand> Lineage::strandsOf(const StepOutline& step) const {
    if (const auto found = irregular_.find(step.step); found != irregular_.end()) return found->second;
    std::vector<Strand> strands;
    strands.reserve(step.rows);
    for (int64_t row = 0; row < step.rows; ++row) strands.push_back({row, row, 0, step.fed, step.past});
    return strands;
}

Service Lineage::serviceOf(const Request& request) const {
    const auto found = services_.find(request.id);
    return found == services_.end() ? Service{.lastStep = request.step} : found->second;
}

}  // namespace genscope
