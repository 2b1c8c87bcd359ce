#include "core/charts/run_index.h"

namespace genscope {
namespace {

float probabilityIn(const TopK& top, int64_t token) {
    const auto rank = std::ranges::find(top.ids, token) - top.ids.begin();
    return top.ids.empty() || token == kNoToken ? NAN : rank < std::ssize(top.ids) ? top.probabilities[rank] : 0;
}

float entropyOf(const TopK& top) {
    const auto bitsOf = [](float share) { return share <= 0 ? 0 : -share * std::log2(share); };
    float bits = 0;
    float rest = 1;
    for (const float share : top.probabilities) {
        bits += bitsOf(share);
        rest -= share;
    }
    if (top.probabilities.empty()) return NAN;
    // No other token is likelier than the last that is listed.
    const float last = top.probabilities.back();
    return rest <= 0 || last <= 0 ? bits : bits - (rest * std::log2(std::min(rest, last)));
}

}  // namespace

void RunIndex::addFigures(const StepRecord& step) {
    if (steps_.empty()) firstStep_ = step.step;
    if (step.step < firstStep_ + std::ssize(steps_)) return;
    const std::vector<TopK> waiting = std::exchange(undecided_, {});
    for (int64_t row = 0; std::ssize(waiting) == step.rows && step.listed() > 0 && row < step.rows; ++row) {
        if (step.originAt(row, step.fed - 1) == Origin::Generated && !waiting[row].ids.empty())
            predictions_[steps_.back().firstRow + row].probability =
                probabilityIn(waiting[row], step.idAt(row, step.fed - 1));
    }
    steps_.resize(step.step - firstStep_ + 1, {.firstRow = predictions_.size()});
    int64_t bytes = 0;
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards)
            bytes += (shard.kv ? shard.kv->bytes : 0) + (shard.state ? shard.state->bytes : 0);
    }
    steps_.back().figures = {static_cast<float>(step.seconds), bytes > 0 ? static_cast<float>(bytes) : NAN};
    for (size_t row = 0; row < step.rowRecords.size() && !step.isServed; ++row) {
        const TopK& top = step.rowRecords[row].top;
        predictions_.push_back({probabilityIn(top, step.chosen[row]), entropyOf(top)});
        if (!step.choseAny()) undecided_.push_back(top);
    }
}

Prediction RunIndex::predictionAt(int64_t step, int64_t row) const {
    const auto at = static_cast<size_t>(step - firstStep_);
    if (at >= steps_.size()) return {};
    const size_t place = steps_[at].firstRow + row;
    return place < (at + 1 < steps_.size() ? steps_[at + 1].firstRow : predictions_.size()) ? predictions_[place]
                                                                                            : Prediction();
}

StepFigures RunIndex::figuresAt(int64_t step) const {
    const auto at = static_cast<size_t>(step - firstStep_);
    return at < steps_.size() ? steps_[at].figures : StepFigures();
}

void RunIndex::add(const StepRecord& step) {
    addFigures(step);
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
