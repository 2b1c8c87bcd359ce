#include "core/trace/columns.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace genscope {
namespace {

constexpr Range kCounts{0, int64_t{1} << 31};

void require(bool holds) {
    if (!holds) throw std::runtime_error("the columns of a batch do not fit together");
}

/// Without the tokens that were ruled out.
TopK topOf(const Tops& tops, int64_t sequence) {
    const int64_t width = tops.ids.shape[1];
    const auto line = [&](const FloatArray& array) { return std::span(array.values).subspan(sequence * width, width); };
    const auto logits = line(tops.logits);
    const auto kept = std::find(logits.begin() + 1, logits.end(), -HUGE_VALF) - logits.begin();
    const auto chances = line(tops.probabilities);
    TopK top{
        std::vector<int64_t>(kept), {logits.begin(), logits.begin() + kept}, {chances.begin(), chances.begin() + kept}};
    std::ranges::transform(line(tops.ids).first(kept), top.ids.begin(), [](float id) {
        require(id >= 0 && id <= static_cast<float>(kCounts.end));
        return static_cast<int64_t>(id);
    });
    return top;
}

void addSequences(const BatchColumns& batch, StepRecord& record) {
    const size_t count = batch.requests.size();
    const Shape& tops = batch.top.ids.shape;
    require(batch.starts.size() == count + 1 && batch.pasts.size() == count && batch.chosen.size() <= count &&
            batch.starts.front() == 0 && batch.starts.back() == record.fed && std::ranges::is_sorted(batch.starts));
    require((tops.empty() || (tops.size() == 2 && tops[1] > 0)) && batch.top.logits.shape == tops &&
            batch.top.probabilities.shape == tops);
    record.sequences.assign(count, {});
    for (int64_t index = 0; index < std::ssize(record.sequences); ++index) {
        SequenceRecord& sequence = record.sequences[index];
        sequence.request = sequence.id = batch.requests[index];
        sequence.begin = batch.starts[index];
        sequence.fed = batch.starts[index + 1] - sequence.begin;
        sequence.past = batch.pasts[index];
        require(kCounts.contains(sequence.past));
        if (index < std::ssize(batch.chosen)) sequence.chosen = batch.chosen[index];
        if (tops.empty() || index >= tops[0] || batch.top.ids.values[index * tops[1]] < 0) continue;
        sequence.outcome.emplace().choiceIndex = batch.starts[index + 1] - 1;
        sequence.outcome->top = topOf(batch.top, index);
    }
    record.rowRecords = {record.sequences.back().outcome.value_or(RowRecord())};
}

/// The kernel aligns a sequence's queries with the last of the keys that it is told of.
MaskRecord maskOf(const KernelMask& told, const StepRecord& record) {
    require(told.lengths.size() == record.sequences.size() && kCounts.contains(told.window.value_or(0)));
    MaskRecord mask{.kind = told.kind, .rows = 1, .queries = record.fed, .keys = record.fed};
    mask.runs.reserve(record.fed);
    for (auto length = told.lengths.begin(); const SequenceRecord& sequence : record.sequences) {
        require(kCounts.contains(*length));
        for (int64_t end = *length - sequence.fed + 1; end <= *length; ++end) {
            const Range seen{std::max<int64_t>(end - told.window.value_or(end), 0), end};
            mask.runs.push_back(end > 0 ? Runs{seen} : Runs());
        }
        mask.keys = std::max({mask.keys, *length++, endOf(sequence)});
    }
    return mask;
}

}  // namespace

void expandColumns(StepRecord& record) {
    require(record.batch.has_value());
    BatchColumns batch = std::move(*record.batch);
    record.batch.reset();
    record.isServed = true;
    record.rows = 1;
    record.past = 0;
    record.fed = std::ssize(batch.origins);
    require(record.fed > 0 && std::ssize(batch.ids) == record.fed && batch.masks.size() <= batch.layerMasks.size());
    require(std::ranges::all_of(batch.positions, [](int64_t each) { return std::abs(each / 2) < kCounts.end; }));
    record.origins = {std::move(batch.origins)};
    record.ids = {{1, record.fed}, std::move(batch.ids)};
    record.positions = {batch.positions.empty() ? Shape() : Shape{1, std::ssize(batch.positions)}, batch.positions};
    if (!batch.requests.empty()) {
        addSequences(batch, record);
        for (const KernelMask& told : batch.masks) record.masks.push_back(maskOf(told, record));
    }
    record.chosen = {record.sequences.empty() ? kNoToken : record.sequences.back().chosen.value_or(kNoToken)};
    if (!record.layers.empty()) return;
    for (const int64_t mask : batch.layerMasks)
        record.layers.push_back(
            {std::ssize(record.layers), mask < 0 ? std::nullopt : std::optional(mask), {{batch.device}}});
}

StepRecord withColumns(StepRecord record) {
    record.batch = {std::move(record.ids.values), std::move(record.positions.values), std::move(record.origins[0])};
    record.ids = record.positions = {};
    record.origins = {};
    record.past = 0;
    record.chosen = {kNoToken};
    return record;
}

}  // namespace genscope
