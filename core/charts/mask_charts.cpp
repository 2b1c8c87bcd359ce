#include <algorithm>

#include <fmt/format.h>

#include "core/charts/chart.h"
#include "core/charts/slot_contents.h"

namespace genscope {
namespace {

constexpr int64_t kQueriesShown = 24;
constexpr int64_t kKeysShownWhole = 48;

std::string wordsFor(std::string kind) {
    std::ranges::replace(kind, '_', ' ');
    return kind;
}

/// The selected layer's if it is of this kind, since two layers can be given different ones.
const MaskRecord* maskOf(const StepRecord& step, const std::string& kind, const Moment& moment) {
    const LayerRecord* selected = step.findLayer(moment.layer);
    const MaskRecord* mask = selected != nullptr && selected->mask ? &step.masks[*selected->mask] : nullptr;
    if (mask == nullptr || mask->kind != kind) {
        const auto first = std::ranges::find(step.masks, kind, &MaskRecord::kind);
        mask = first == step.masks.end() ? nullptr : &*first;
    }
    return mask != nullptr && (moment.row < mask->rows || mask->rows == 1) ? mask : nullptr;
}

/// A recurrent mask has one line a step, and an attention mask one for each query.
Range linesOf(const StepRecord& step, const MaskRecord& mask, int64_t row) {
    const int64_t past = step.sequenceAt(row, 0).past;
    return mask.kind == kRecurrent ? Range{step.step, step.step + std::min<int64_t>(mask.queries, 1)}
                                   : Range{past, past + mask.queries};
}

void addMask(Chart& chart, const StepRecord& step, const MaskRecord& mask, int64_t row, const Runs& padding,
             bool faded) {
    const Range lines = linesOf(step, mask, row);
    const Range keys{mask.firstKey, mask.firstKey + mask.keys};
    chart.patches.push_back({keys, lines, Ink::Hidden, faded});
    for (const Range run : intersect(padding, Runs{keys})) chart.patches.push_back({run, lines, Ink::Padding, faded});
    if (const Range beyond{step.sequenceAt(row, 0).past + step.fed, keys.end}; beyond.size() > 0) {
        chart.patches.push_back({beyond, lines, Ink::Unwritten, faded});
    }
    for (int64_t query = 0; query < lines.size(); ++query) {
        for (const Range run : runsOf(mask, mask.rows == 1 ? 0 : row, query)) {
            chart.patches.push_back(
                {{run.begin + mask.firstKey, run.end + mask.firstKey}, only(lines.begin + query), Ink::Visible, faded});
        }
    }
    for (const KeyRead& read : mask.reads) {
        const SequenceRecord& sequence = step.sequences[read.sequence];
        for (const StrayKeys& strays : read.strays) {
            if (sequence.row != row || strays.kind == kUnknownKey) continue;
            for (const Range run : strays.places)
                chart.patches.push_back({run, only(lines.begin + sequence.begin + strays.query), Ink::Wrong, faded});
        }
    }
}

void addExpected(Chart& chart, const Moment& moment, const MaskRecord& mask) {
    const Range lines = linesOf(*moment.record, mask, moment.row);
    for (const Finding* finding : moment.findingsFor(RuleView::Masks)) {
        for (const Mark& mark : finding->marks) {
            const int64_t line = mark.slot.value_or(lines.begin);
            if (mark.step != moment.step() || mark.row != moment.row || mark.mask != mask.kind) continue;
            if (mark.slots.empty() && mark.expected.empty() && lines.contains(line)) {
                for (const Range run : slotsSeen(mask, moment.row, line - lines.begin))
                    chart.patches.push_back({run, only(line), Ink::Wrong});
            }
            if (mark.slots.empty() || !lines.contains(line)) continue;
            const Runs seen = slotsSeen(mask, moment.row, line - lines.begin);
            for (const Range run : unite(subtract(seen, mark.slots), subtract(mark.slots, seen))) {
                chart.patches.push_back({run, only(line), Ink::Wrong});
            }
            for (const Range run : mark.slots) chart.patches.push_back({run, only(line), Ink::Expected});
        }
    }
}

std::string noteOn(const MaskRecord& mask, const Moment& moment) {
    if (mask.kind == kRecurrent) return "Recurrent layers: what enters the state";
    std::string note = fmt::format("{}, {} × {}", wordsFor(mask.kind), mask.queries, mask.keys);
    const auto& layers = moment.model().layers;
    const auto layer = std::ranges::find(layers, mask.kind, &LayerInfo::mask);
    if (layer != layers.end() && layer->window) note += fmt::format(", window {}", *layer->window);
    // The far end of a long mask is out of sight.
    if (const Runs seen = mask.queries == 1 ? slotsSeen(mask, moment.row, 0) : Runs();
        mask.keys > kKeysShownWhole && Range{1, 4}.contains(std::ssize(seen)))
        note += ". It sees " + formatRuns(seen);
    return mask.implied.empty() ? note : note + ". " + mask.implied;
}

/// Where the mask first goes wrong: at the start of a run of wrong keys, or at its end if nothing lies before it.
std::optional<Patch> firstWrongCell(const Chart& chart, Range lines, const Moment& moment, const std::string& kind) {
    for (const Mark* mark : moment.marksFor(RuleView::Masks)) {
        if (mark->mask != kind || !mark->slot || !lines.contains(*mark->slot)) continue;
        lines = only(*mark->slot);
        break;
    }
    for (const Patch& patch : chart.patches) {
        if (patch.ink == Ink::Wrong && lines.contains(patch.y))
            return Patch{only(patch.x.begin > 0 ? patch.x.begin : patch.x.end - 1), only(patch.y.begin)};
    }
    return std::nullopt;
}

Range around(int64_t cell, int64_t count, Range all) {
    const int64_t begin = std::max(std::min(cell - (count / 2), all.end - count), all.begin);
    return {begin, std::min(begin + count, all.end)};
}

/// A large mask is shown where it is wrong, or else at the keys that the step fed, without its padding.
void frame(Chart& chart, Range lines, Range fed, const std::optional<Patch>& wrong) {
    chart.x.followed = wrong ? wrong->x : fed;
    chart.y.followed = wrong ? wrong->y : lines;
    if (chart.x.shown.size() <= kKeysShownWhole && chart.y.shown.size() <= kKeysShownWhole) return;
    if (wrong) {
        chart.x.peaks = {wrong->x.begin};
        chart.x.shown = around(wrong->x.begin, kQueriesShown, chart.x.all);
        chart.y.shown = around(wrong->y.begin, kQueriesShown / 2, chart.y.all);
        return;
    }
    chart.x.leastPixels = 20;
    chart.y.leastPixels = 12;
}

Chart maskChart(const Moment& moment, const MaskRecord& current, const Runs& padding) {
    const bool recurs = current.kind == kRecurrent;
    Chart chart{.note = noteOn(current, moment)};
    const Range own = linesOf(*moment.record, current, moment.row);
    const int64_t end = moment.record->sequenceAt(moment.row, 0).past + moment.record->fed;
    std::vector<std::shared_ptr<const StepRecord>> shown;
    Range lines = own;
    Range keys{current.firstKey, current.firstKey + current.keys};
    const auto history = moment.history();
    for (auto step = history.rbegin(); step != history.rend(); ++step) {
        const MaskRecord* mask = maskOf(**step, current.kind, moment);
        const bool isEarlier = *step != moment.record;
        if (mask == nullptr) continue;
        const Range its = linesOf(**step, *mask, moment.row);
        if (isEarlier && its.end > lines.begin) continue;
        addMask(chart, **step, *mask, moment.row, padding, isEarlier);
        lines.begin = its.begin;
        if (own.end - its.end < kQueriesShown) keys.begin = std::min(keys.begin, mask->firstKey);
        shown.push_back(*step);
    }
    addExpected(chart, moment, current);
    const Range recent{std::max(lines.begin, std::min(own.begin, own.end - kQueriesShown)), own.end};
    chart.y = {recurs ? "step" : "query slot", atLeast(lines, 8), atLeast(recent, 8)};
    chart.x = {recurs ? "slot" : "key slot", atLeast({0, std::max(keys.end, end)}, 16),
               atLeast({keys.begin, std::min(std::max(keys.end, end), end + 6)}, 16)};
    const Runs real = subtract(Runs{{end - moment.record->fed, end}}, padding);
    const Range fed = real.empty() ? Range{end - moment.record->fed, end} : hullOf(real.front(), real.back());
    // One of the wrong size is best seen whole.
    if ((recurs ? current.keys : current.queries) == moment.record->fed)
        frame(chart, recurs || !own.contains(fed) ? own : fed, fed, firstWrongCell(chart, own, moment, current.kind));
    chart.x.tokensIn = [moment](Range slots) { return tokensInSlots(moment, slots); };
    if (!recurs) chart.y.tokensIn = chart.x.tokensIn;
    chart.selected = {{chart.x.all, own}};
    chart.spotAt = [=, kind = current.kind](int64_t key, int64_t line) -> Spot {
        for (const auto& step : shown) {
            const MaskRecord& mask = *maskOf(*step, kind, moment);
            if (key < 0 || !linesOf(*step, mask, moment.row).contains(line)) continue;
            const Runs seen = slotsSeen(mask, moment.row, line - linesOf(*step, mask, moment.row).begin);
            const int64_t past = step->sequenceAt(moment.row, 0).past;
            const std::string token = holds(padding, key) ? "" : describeSlot(moment, step->step, key);
            const std::string about = (token.empty() ? "" : ", " + token + (recurs ? "," : "")) +
                                      (holds(padding, key)       ? ", which is padding"
                                       : key < mask.firstKey     ? ", which has left the cache"
                                       : key >= past + step->fed ? ", which is unwritten"
                                                                 : "");
            const std::string text =
                recurs ? fmt::format("step {}: slot {}{} {} the state", step->step, key, about,
                                     holds(seen, key) ? "enters" : "does not enter")
                       : fmt::format("step {}: query {}, {}, {} key {}{}\nIt sees {}", step->step, line,
                                     moment.describeFedAt(*step, line - past),
                                     holds(seen, key) ? "sees" : "does not see", key, about, formatRuns(seen));
            return {.text = text, .step = step->step, .slot = key};
        }
        return {};
    };
    chart.lightFor = [recurs, x = chart.x.all, y = chart.y.all](int64_t slot) {
        return recurs ? std::vector<Patch>{{only(slot), y}} : std::vector<Patch>{{only(slot), y}, {x, only(slot)}};
    };
    return chart;
}

}  // namespace

std::vector<Chart> maskCharts(const Moment& moment) {
    if (!moment.record) return {{.whyEmpty = moment.whyNoStep}};
    const Runs padding = moment.padding();
    const bool attends = moment.nearestLayer(false).has_value();
    const bool isPadded = std::ranges::any_of(
        moment.record->origins, [](const std::string& row) { return row.find('_') != std::string::npos; });
    std::vector<std::string> kinds;
    for (const MaskRecord& mask : moment.record->masks) {
        // Without padding a recurrent mask says nothing, so it yields its room.
        const bool tells = mask.kind != kRecurrent || !attends || isPadded || !fits(mask, *moment.record);
        if (tells && std::ranges::count(kinds, mask.kind) == 0 && kinds.size() < 4) kinds.push_back(mask.kind);
    }
    std::ranges::sort(kinds);
    std::vector<Chart> charts;
    for (const std::string& kind : kinds) {
        if (const MaskRecord* mask = maskOf(*moment.record, kind, moment))
            charts.push_back(maskChart(moment, *mask, padding));
    }
    if (!moment.record->cross.empty()) charts.push_back(crossChart(moment));
    if (charts.empty()) {
        return {{.whyEmpty = moment.record->failed ? "The step failed before any layer was given a mask."
                                                   : "No mask was recorded at this step."}};
    }
    charts.front().problem = expectedBesideSeen(moment.findingsFor(RuleView::Masks), moment.step());
    nameRow(charts.front(), moment);
    return charts;
}

}  // namespace genscope
