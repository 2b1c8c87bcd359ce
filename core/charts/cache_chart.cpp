#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/charts/chart.h"
#include "core/charts/slot_contents.h"

namespace genscope {
namespace {

constexpr int64_t kStepsShown = 14;
constexpr int64_t kSlotsShownWhole = 32;

const KvRecord* kvOf(const StepRecord& step, std::optional<int64_t> layer) {
    const LayerRecord* found = layer ? step.findLayer(*layer) : nullptr;
    return found != nullptr && !found->shards.empty() && found->shards[0].kv ? &*found->shards[0].kv : nullptr;
}

/// A step that does not say where it wrote appended.
int64_t slotOf(const StepOutline& step, int64_t index) {
    return std::ssize(step.slots) == step.fed ? step.slots[index] : step.past + index;
}

std::optional<int64_t> indexAt(const StepOutline& step, int64_t slot) {
    if (Range{0, step.fed}.contains(slot - step.past) && slotOf(step, slot - step.past) == slot)
        return slot - step.past;
    const auto found = std::ranges::find(step.slots, slot);
    return found == step.slots.end() ? std::nullopt : std::optional(found - step.slots.begin());
}

void addCell(Chart& chart, int64_t slot, int64_t step, Ink ink, bool faded) {
    Patch* last = chart.patches.empty() ? nullptr : &chart.patches.back();
    if (last != nullptr && last->ink == ink && last->y.begin == step && last->x.end == slot) {
        ++last->x.end;
    } else {
        chart.patches.push_back({only(slot), only(step), ink, faded});
    }
}

void addLine(Chart& chart, const Moment& moment, const StepOutline& step, int64_t capacity) {
    if (step.listed() < step.fed) return;
    const bool isLater = step.step > moment.step();
    const Range line = only(step.step);
    if (capacity > step.past) chart.patches.push_back({{step.past, capacity}, line, Ink::Unwritten, isLater});
    if (step.past > 0) chart.patches.push_back({{0, step.past}, line, Ink::Held, isLater});
    if (!step.slots.empty() && std::ssize(step.slots) != step.fed) {
        for (const Range run : toRuns(step.slots)) chart.patches.push_back({run, line, Ink::Wrong, isLater});
        return;
    }
    for (int64_t index = 0; index < step.fed && moment.row < step.rows; ++index) {
        addCell(chart, slotOf(step, index), step.step,
                step.failed ? Ink::Wrong : inkOf(step.originAt(moment.row, index)), isLater);
    }
}

/// The position of the sequence that a ring's slot holds once the cache is `length` long.
int64_t ringContent(int64_t slot, int64_t length, int64_t window) {
    return slot + (length - 1 - slot) / window * window;
}

void addRingLine(Chart& chart, const Moment& moment, const StepRecord& step, const KvRecord& kv, int64_t window) {
    chart.patches.push_back({{0, std::min(kv.lengthAfter, window)}, only(step.step), Ink::Held});
    for (const Range run : kv.written) {
        for (int64_t slot = run.begin; slot < std::min(run.end, run.begin + step.fed); ++slot) {
            const int64_t index = ringContent(slot, kv.lengthAfter, window) - step.past;
            if (Range{0, step.fed}.contains(index))
                addCell(chart, slot, step.step, inkOf(step.originAt(moment.row, index)), false);
        }
    }
}

void addExpected(Chart& chart, const Moment& moment) {
    for (const Finding& finding : moment.verdict->findings) {
        const Rule* rule = findRule(finding.rule);
        if (rule == nullptr || rule->view != RuleView::Cache) continue;
        for (const Mark& mark : finding.marks) {
            if (mark.row != moment.row && mark.slot) continue;
            const bool isLater = mark.step > moment.step();
            if (mark.slot && isError(finding))
                chart.patches.push_back({only(*mark.slot), only(mark.step), Ink::Wrong, isLater});
            for (const Range run : mark.slots) chart.patches.push_back({run, only(mark.step), Ink::Expected, isLater});
        }
    }
}

std::vector<Patch> patchesOf(const Moment& moment, Range lines, int64_t stride, int64_t capacity) {
    Chart chart;
    const auto& steps = moment.trace->steps();
    const auto add = [&](const StepOutline& step) {
        addLine(chart, moment, step, step.cache == moment.record->cache ? capacity : 0);
    };
    if (lines.begin > steps.first()) add(steps[steps.first()]);  // so that the legend has the prompt's colours
    for (int64_t line = std::max(lines.begin, steps.first()), due = line; line < std::min(lines.end, std::ssize(steps));
         ++line) {
        const StepOutline& step = steps[line];
        if (line < due && !step.failed && step.fed == 1 && step.past == steps[line - 1].past + 1) continue;
        add(step);
        due = line + stride;
    }
    addExpected(chart, moment);
    return std::move(chart.patches);
}

/// The other lines of a long trace are made only if they come into view.
void addNearbyLines(Chart& chart, const Moment& moment, int64_t capacity) {
    constexpr int64_t kLinesEachWay = 1000;
    const Range all = moment.trace->steps().numbers();
    chart.linesMade = {std::max(moment.step() - kLinesEachWay, all.begin),
                       std::min(moment.step() + kLinesEachWay, all.end)};
    chart.patches = patchesOf(moment, chart.linesMade, 1, capacity);
    if (chart.linesMade == all) return;
    chart.patchesIn = [=](Range lines, int64_t stride) { return patchesOf(moment, lines, stride, capacity); };
    for (const StepOutline& step : moment.trace->steps())
        chart.x.all.end = std::max(chart.x.all.end, step.past + step.fed);
}

std::string marksAt(const Moment& moment, int64_t step, int64_t slot) {
    std::string text;
    for (const Finding& finding : moment.verdict->findings) {
        for (const Mark& mark : finding.marks) {
            const bool isHere =
                mark.step == step && ((mark.slot == slot && mark.row == moment.row) || holds(mark.slots, slot));
            if (isHere && !mark.expected.empty())
                text += fmt::format("\n{}: expected {}, got {}", finding.rule, mark.expected, mark.seen);
        }
    }
    return text;
}

void addReadouts(Chart& chart, const Moment& moment, std::optional<int64_t> window) {
    const auto outlineOf = [moment](int64_t step) {
        return moment.trace->steps().numbers().contains(step) ? &moment.trace->steps()[step] : nullptr;
    };
    const auto slotBehind = [window](const StepOutline& step, int64_t column) {
        const int64_t length = step.past + step.fed;
        return !window                                                ? column
               : Range{0, std::min(*window, length)}.contains(column) ? ringContent(column, length, *window)
                                                                      : -1;
    };
    chart.cellText = [=](int64_t column, int64_t line) -> std::string {
        const StepOutline* step = outlineOf(line);
        if (step == nullptr || (window && line > moment.step())) return "";
        const int64_t slot = slotBehind(*step, column);
        const auto index = indexAt(*step, slot);
        if (!index) return window && slot >= 0 ? std::to_string(slot) : "";
        const auto position = step->positionAt(moment.row, *index);
        return position ? std::to_string(*position) : "";
    };
    chart.spotAt = [=](int64_t column, int64_t line) -> Spot {
        const StepOutline* step = outlineOf(line);
        if (step == nullptr || column < 0) return {};
        const int64_t slot = slotBehind(*step, column);
        std::string what = "empty";
        if (const auto index = indexAt(*step, slot)) {
            const auto position = step->positionAt(moment.row, *index);
            what = "fed " + moment.describeFedAt(*step, *index) +
                   (position ? fmt::format(" at position {}", *position) : "");
        } else if (Range{0, step->past}.contains(slot)) {
            what = describeSlot(moment, line, slot);
            what += what.empty() ? "in the cache from an earlier step" : ", in the cache from an earlier step";
        }
        const std::string ring = window && slot >= 0 ? fmt::format(" (the sequence's {})", slot) : "";
        return {.text = fmt::format("step {}, slot {}{}: {}{}", line, column, ring, what, marksAt(moment, line, slot)),
                .step = line,
                .slot = slot};
    };
    chart.lightFor = [window, lines = chart.y.all](int64_t slot) {
        return std::vector<Patch>{{only(window ? slot % *window : slot), lines}};
    };
}

/// The slots that a finding marks, or else those that the selected step wrote, without its padding.
Range slotsOfNote(const Chart& chart, const Moment& moment, bool isRing) {
    Range written;
    Range padded;
    for (const Patch& patch : chart.patches) {
        if (patch.y.begin != moment.step() || patch.ink == Ink::Held || patch.ink == Ink::Unwritten ||
            patch.ink == Ink::Expected)
            continue;
        Range& kind = patch.ink == Ink::Padding ? padded : written;
        kind = hullOf(kind, patch.x);
    }
    if (written.size() == 0) written = padded;
    for (const Mark* mark : moment.marksFor(RuleView::Cache)) {
        if (isRing || !mark->mask.empty() || (!mark->slot && mark->slots.empty())) continue;
        Range marked = mark->slot ? only(*mark->slot) : written;
        for (const Range run : mark->slots) marked = hullOf(marked, run);
        return marked;
    }
    return written;
}

/// In a long cache, only the slots of note are shown, each wide enough for its position.
void frameSlots(Chart& chart, const Moment& moment, bool isRing) {
    Axis& slots = chart.x;
    for (const Patch& patch : chart.patches) {
        slots.all.end = std::max(slots.all.end, patch.x.end);
        // A long static cache would squeeze what is written into a sliver.
        const int64_t end = patch.ink == Ink::Unwritten ? std::min(patch.x.end, patch.x.begin + 6) : patch.x.end;
        if (chart.y.shown.contains(patch.y.begin)) slots.shown.end = std::max(slots.shown.end, end);
    }
    slots.all = atLeast(slots.all, isRing ? 1 : 16);
    slots.shown = atLeast(slots.shown, isRing ? 1 : 16);
    slots.followed = slotsOfNote(chart, moment, isRing);
    if (slots.shown.end <= kSlotsShownWhole || slots.followed.size() == 0) return;
    slots.shown.end = std::min(slots.shown.end, std::max(slots.followed.end + kStepsShown, kSlotsShownWhole));
    constexpr double kDigit = 6.5;
    slots.leastPixels =
        kDigit * static_cast<double>(std::to_string(moment.record->past + moment.record->fed).size() + 1);
}

std::string noteOn(const StepRecord& step, const KvRecord* kv, std::optional<int64_t> layer) {
    std::string counts = fmt::format("{} cached, {} fed", step.past, step.fed);
    if (!step.cache) return "No cache: every step feeds the whole sequence";
    if (kv == nullptr) return counts;
    return fmt::format("{}. Layer {}: {} {}", counts, layer.value_or(0), kv->kind, formatShape(kv->shape));
}

}  // namespace

Chart cacheChart(const Moment& moment) {
    if (!moment.record) return {.whyEmpty = moment.whyNoStep};
    const auto& steps = moment.trace->steps();
    const auto layer = moment.nearestLayer(false);
    const KvRecord* kv = kvOf(*moment.record, layer);
    const auto window = kv != nullptr && kv->kind == "ring" ? moment.model().layers[*layer].window : std::nullopt;
    const int64_t capacity = kv != nullptr && !window ? kv->capacity.value_or(0) : 0;

    Chart chart{.note = noteOn(*moment.record, kv, layer)};
    chart.problem = expectedBesideSeen(moment.findingsFor(RuleView::Cache), moment.step());
    const int64_t lastShown = std::min(std::max(moment.step() + 3, steps.first() + kStepsShown), std::ssize(steps));
    chart.y = {"step", atLeast(steps.numbers(), 8),
               atLeast({std::max(lastShown - kStepsShown, steps.first()), lastShown}, 8)};
    chart.x.label = window ? "ring buffer slot (numbers are positions)" : "cache slot (numbers are positions)";
    if (window) {
        for (const auto& step : moment.history()) {
            if (const KvRecord* ring = kvOf(*step, layer)) addRingLine(chart, moment, *step, *ring, *window);
        }
    } else {
        addNearbyLines(chart, moment, capacity);
    }
    chart.y.followed = only(moment.step());
    frameSlots(chart, moment, window.has_value());
    chart.selected = {{chart.x.all, only(moment.step())}};
    // A warning's cell keeps its colour, so this is all that points to it.
    if (const auto marks = moment.marksFor(RuleView::Cache);
        !window && !marks.empty() && marks[0]->slot && marks[0]->mask.empty())
        chart.selected.push_back({only(*marks[0]->slot), only(moment.step())});
    addReadouts(chart, moment, window);
    nameRow(chart, moment);
    return chart;
}

}  // namespace genscope
