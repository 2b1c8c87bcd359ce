#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/charts/chart.h"
#include "core/charts/slot_contents.h"

namespace genscope {
namespace {

/// The selected layer's, or else the first.
const CrossRead& readOf(const StepRecord& step, int64_t layer) {
    const auto found = std::ranges::find_if(
        step.cross, [&](const CrossRead& read) { return std::ranges::count(read.layers, layer) > 0; });
    return found == step.cross.end() ? step.cross.front() : *found;
}

Range linesOf(const StepRecord& step, int64_t row) {
    const int64_t past = step.sequenceAt(row, 0).past;
    return {past, past + step.fed};
}

void addStep(Chart& chart, const StepRecord& step, const Moment& moment, bool faded) {
    const MaskRecord& mask = readOf(step, moment.layer).mask;
    const Range lines = linesOf(step, moment.row);
    chart.patches.push_back({{0, mask.keys}, lines, Ink::Hidden, faded});
    for (const Range run : step.sources.empty() ? Runs() : step.sources[moment.row].padding.value_or(Runs()))
        chart.patches.push_back({run, lines, Ink::Padding, faded});
    for (int64_t query = 0; query < step.fed; ++query) {
        for (const Range run : slotsSeen(mask, moment.row, query))
            chart.patches.push_back({run, only(lines.begin + query), Ink::Visible, faded});
    }
}

void addExpected(Chart& chart, const Moment& moment, const CrossRead& read) {
    const Range lines = linesOf(*moment.record, moment.row);
    const bool isStale = std::ranges::count(read.stale, moment.row, &StaleKeys::row) > 0;
    for (const Finding* finding : moment.findingsFor(RuleView::Masks)) {
        for (const Mark& mark : finding->marks) {
            if (mark.step != moment.step() || mark.row != moment.row || mark.mask != read.mask.kind) continue;
            for (int64_t query = 0; query < lines.size(); ++query) {
                const Runs seen = slotsSeen(read.mask, moment.row, query);
                for (const Range run : isStale ? seen : unite(subtract(seen, mark.slots), subtract(mark.slots, seen)))
                    chart.patches.push_back({run, only(lines.begin + query), Ink::Wrong});
            }
            for (const Range run : mark.slots) chart.patches.push_back({run, lines, Ink::Expected});
        }
    }
}

}  // namespace

Chart crossChart(const Moment& moment) {
    const StepRecord& step = *moment.record;
    const CrossRead& read = readOf(step, moment.layer);
    const int64_t length = step.sources.empty() ? read.mask.keys : step.sources[moment.row].length;
    Chart chart{.note = fmt::format("cross-attention: {} for a source of {}", countOf(read.mask.keys, "key"), length)};
    Range lines = linesOf(step, moment.row);
    std::vector<std::shared_ptr<const StepRecord>> shown;
    const auto history = moment.history();
    for (auto each = history.rbegin(); each != history.rend(); ++each) {
        const Range its = linesOf(**each, moment.row);
        if ((*each)->cross.empty() || (!shown.empty() && its.end > lines.begin)) continue;
        addStep(chart, **each, moment, !shown.empty());
        lines.begin = its.begin;
        shown.push_back(*each);
    }
    addExpected(chart, moment, read);
    const Range keys = atLeast({0, std::max(length, read.mask.keys)}, 8);
    chart.x = {"position in the source", keys, keys};
    chart.y = {"query slot", atLeast(lines, 8), atLeast(lines, 8)};
    chart.y.followed = linesOf(step, moment.row);
    chart.y.leastPixels = 6;
    chart.y.tokensIn = [moment](Range slots) { return tokensInSlots(moment, slots); };
    chart.selected = {{keys, linesOf(step, moment.row)}};
    chart.spotAt = [shown, moment](int64_t key, int64_t line) -> Spot {
        for (const auto& each : shown) {
            const Range its = linesOf(*each, moment.row);
            if (!its.contains(line)) continue;
            const Runs seen = slotsSeen(readOf(*each, moment.layer).mask, moment.row, line - its.begin);
            return {.text = fmt::format("step {}: query {} {} position {} of the source\nIt sees {}", each->step, line,
                                        holds(seen, key) ? "sees" : "does not see", key, formatRuns(seen)),
                    .step = each->step};
        }
        return {};
    };
    return chart;
}

}  // namespace genscope
