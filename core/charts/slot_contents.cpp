#include "core/charts/slot_contents.h"

#include <algorithm>

#include "core/charts/chart.h"

namespace genscope {
namespace {

using Visitor = std::function<void(int64_t slot, const StepOutline& step, int64_t row, int64_t index)>;

/// Goes back from `last` through the steps that fed the row's sequence, and visits those of `slots` that it finds.
void traceBack(const Moment& moment, int64_t last, Range slots, const Visitor& visit) {
    const auto& steps = moment.trace->steps();
    const StepOutline& start = steps[last];
    int64_t row = moment.row;
    std::optional<int64_t> sequence;
    if (last == moment.step()) sequence = moment.record->sequenceAt(row, 0).id;
    std::optional<int64_t> known;  // the slots from this one on have been found
    for (int64_t number = last;
         number >= steps.first() && known.value_or(slots.end) > std::max<int64_t>(slots.begin, 0); --number) {
        const StepOutline& step = steps[number];
        if (step.model != start.model || step.cache != start.cache || (step.failed && number != last)) continue;
        const std::vector<RowPart> parts = moment.runIndex->partsOf(step);
        const bool isFlat = sequence && std::ssize(parts) > step.rows;
        const auto part = isFlat ? std::ranges::find(parts, *sequence, &RowPart::sequence)
                                 : std::ranges::find(parts, row, &RowPart::row);
        if (part == parts.end()) continue;
        const int64_t end = part->past + part->fed;
        if (known && part->past >= *known) continue;  // what it fed was cropped
        if (known && end < *known) return;            // the cache was filled unseen
        for (int64_t slot = std::max(part->past, slots.begin); slot < std::min(known.value_or(end), slots.end); ++slot)
            visit(slot, step, part->row, part->begin + slot - part->past);
        known = part->past;
        row = part->fromRow.value_or(part->row);
    }
}

}  // namespace

std::vector<std::string> tokensInSlots(const Moment& moment, Range slots) {
    std::vector<std::string> words(slots.size());
    const auto embeddingsBefore = [](const StepOutline& step, int64_t row, int64_t index) {
        return std::count(step.origins[row].begin(), step.origins[row].begin() + index,
                          static_cast<char>(Origin::Embedding));
    };
    traceBack(moment, moment.step(), slots, [&](int64_t slot, const StepOutline& step, int64_t row, int64_t index) {
        const Origin origin = step.originAt(row, index);
        const int64_t id = step.idAt(row, index);
        words[slot - slots.begin] = origin == Origin::Padding ? "pad"
                                    : id != kNoToken          ? moment.tokenText(id, step.model)
                                    : origin == Origin::Embedding
                                        ? "E" + std::to_string(embeddingsBefore(step, row, index))
                                        : "";
    });
    return words;
}

std::string describeSlot(const Moment& moment, int64_t step, int64_t slot) {
    std::string text;
    traceBack(moment, step, only(slot), [&](int64_t, const StepOutline& feeder, int64_t row, int64_t index) {
        Moment ofRow = moment;
        ofRow.row = row;
        text = ofRow.describeFedAt(feeder, index);
    });
    return text;
}

}  // namespace genscope
