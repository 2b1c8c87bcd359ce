#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/charts/chart.h"

namespace genscope {
namespace {

using Kind = Lease::Kind;
using Leases = std::vector<Lease>;

constexpr int64_t kStepsBefore = 384;
constexpr int64_t kStepsAfter = 128;
constexpr int64_t kStepsInView = 40;
constexpr int64_t kPlacesShown = 12;

/// Those of one chart, in order of place and step.
class Sheet {
public:
    Sheet(const Leases& all, std::initializer_list<Kind> kinds, size_t group) {
        std::ranges::copy_if(all, std::back_inserter(leases_), [&](const Lease& each) {
            return each.group == group && std::ranges::count(kinds, each.kind) > 0;
        });
        std::ranges::sort(leases_, {}, [](const Lease& each) { return (int64_t{each.place} << 32) + each.begin; });
    }

    const Leases& all() const { return leases_; }
    Range places() const { return leases_.empty() ? Range() : Range{leases_.front().place, leases_.back().place + 1L}; }

    /// The last that began by this step, though it may have ended.
    const Lease* latestAt(int64_t step, int64_t place, bool isCopy = false) const {
        const Lease* found = nullptr;
        for (const Lease& each : std::ranges::equal_range(leases_, place, {}, &Lease::place)) {
            if (each.begin <= step && (each.kind == Kind::Copy) == isCopy) found = &each;
        }
        return found;
    }
    const Lease* at(int64_t step, int64_t place, bool isCopy = false) const {
        const Lease* found = latestAt(step, place, isCopy);
        return found != nullptr && step < found->end ? found : nullptr;
    }

private:
    Leases leases_;
};

Ink inkOf(Kind kind) {
    switch (kind) {
        case Kind::Prefill: return Ink::Prompt;
        case Kind::Decode: return Ink::Generated;
        case Kind::SharedBlock: return Ink::Shared;
        case Kind::Copy: return Ink::Copied;
        default: return Ink::Request;
    }
}

/// The stretch around the selected step. The timeline goes to the others.
Range stepsAround(const Moment& moment) {
    return {std::max(moment.step() - kStepsBefore, moment.trace->steps().first()),
            std::min(moment.step() + kStepsAfter, moment.occupancy->stepsAdded())};
}

std::string whyNoPool(const Moment& moment) {
    if (!moment.record) return moment.whyNoStep;
    if (!moment.record->pool)
        return "This view is for the steps of an inference server, whose requests share a pool of blocks.";
    return moment.step() >= moment.occupancy->stepsAdded() ? "The rules have not reached this step yet…" : "";
}

Chart chartOf(const Moment& moment, const Sheet& sheet, const char* noun) {
    Chart chart;
    const Range steps = stepsAround(moment);
    const int64_t last = std::min(std::max(moment.step() + (kStepsInView / 4), steps.begin + kStepsInView), steps.end);
    chart.x = {"step", atLeast(steps, 8), atLeast({std::max(last - kStepsInView, steps.begin), last}, 8)};
    chart.x.followed = only(moment.step());
    chart.y = {noun, atLeast(sheet.places(), 4), atLeast(sheet.places(), 4)};
    chart.patches.reserve(sheet.all().size() + 1);
    for (const Lease& each : sheet.all()) {
        const Range held{std::max<int64_t>(each.begin, steps.begin), std::min<int64_t>(each.end, steps.end)};
        if (each.kind != Kind::Copy)
            chart.patches.push_back({held, only(each.place), inkOf(each.kind), false, tintOf(each.request)});
    }
    chart.selected = {{only(moment.step()), chart.y.all}};
    return chart;
}

/// Brings a place close enough to read, and the steps from `since` on.
void frame(Chart& chart, int64_t place, int64_t since) {
    const int64_t end =
        std::min(std::max(place + (kPlacesShown / 2), chart.y.all.begin + kPlacesShown), chart.y.all.end);
    chart.y.shown = {std::max(end - kPlacesShown, chart.y.all.begin), end};
    chart.y.followed = only(place);
    chart.x.shown.begin = std::clamp(since - 1, chart.x.all.begin, chart.x.shown.begin);
}

void addFindings(Chart& chart, const Moment& moment, bool isState, std::span<const int64_t> layers) {
    for (const Finding& finding : moment.verdict->findings) {
        for (const Mark& mark : finding.marks) {
            const auto& place = mark.place;
            if (!place || place->isState != isState || std::ranges::count(layers, place->layer) == 0) continue;
            chart.patches.push_back({only(mark.step), only(place->number), Ink::Wrong});
            if (mark.step != moment.step()) continue;
            if (place->writer) chart.selected.push_back({only(place->writtenAt), only(place->number)});
            chart.problem =
                fmt::format("Request {} reads {} {}", finding.request.value_or(0), chart.y.label, place->number);
            if (place->writer)
                chart.problem += fmt::format(", which is request {}'s, from step {}", *place->writer, place->writtenAt);
            chart.y.all = hullOf(chart.y.all, only(place->number));
            frame(chart, place->number, place->writer ? place->writtenAt : mark.step);
        }
    }
}

std::string describeHolder(const Sheet& sheet, int64_t step, int64_t place) {
    const Lease* last = sheet.latestAt(step, place);
    const Lease* copy = sheet.at(step, place, true);
    const std::string copied = copy != nullptr ? fmt::format(", copied from block {}", copy->request) : "";
    if (last == nullptr) return "free" + copied;
    if (step >= last->end)
        return fmt::format("free since step {}, after request {}{}", last->end, last->request, copied);
    return fmt::format("{} request {} {} step {}{}", last->kind == Kind::SharedBlock ? "a prefix of" : "held by",
                       last->request, last->kind == Kind::SharedBlock ? "that others share, since" : "since",
                       last->begin, copied);
}

Chart placesChart(const Moment& moment, const std::shared_ptr<const Sheet>& sheet, bool isState,
                  std::span<const int64_t> layers) {
    Chart chart = chartOf(moment, *sheet, isState ? "state slot" : "block");
    chart.patches.insert(chart.patches.begin(), {stepsAround(moment), chart.y.all, Ink::Free});
    int64_t held = 0;
    for (const Lease& each : sheet->all()) {
        held += each.kind != Kind::Copy && each.steps().contains(moment.step()) ? 1 : 0;
        if (each.kind != Kind::Copy) continue;
        chart.patches.push_back({each.steps(), only(each.place), Ink::Copied});
        const double x = each.begin;
        chart.arrows.push_back({x, static_cast<double>(each.request), x, static_cast<double>(each.place)});
    }
    chart.note = fmt::format("{} in use, for {} {}", countOf(held, chart.y.label),
                             layers.size() > 1 ? "layers" : "layer", formatRuns(toRuns(layers)));
    addFindings(chart, moment, isState, layers);
    const auto requestAt = [sheet](int64_t step, int64_t place) {
        const Lease* found = sheet->at(step, place);
        return found != nullptr && found->kind != Kind::SharedBlock ? std::optional<int64_t>(found->request)
                                                                    : std::nullopt;
    };
    chart.cellText = [=](int64_t step, int64_t place) {
        const auto request = requestAt(step, place);
        return request ? std::to_string(*request) : "";
    };
    chart.spotAt = [=, steps = stepsAround(moment), noun = chart.y.label](int64_t step, int64_t place) -> Spot {
        if (!steps.contains(step) || place < 0) return {};
        return {.text = fmt::format("step {}, {} {}: {}", step, noun, place, describeHolder(*sheet, step, place)),
                .step = step,
                .request = requestAt(step, place)};
    };
    return chart;
}

/// That of the selected layer, or else the first.
template <typename Group>
size_t groupOf(const std::vector<Group>& groups, int64_t layer) {
    const auto found =
        std::ranges::find_if(groups, [&](const Group& each) { return std::ranges::count(each.layers, layer) > 0; });
    return found == groups.end() ? 0 : found - groups.begin();
}

}  // namespace

std::vector<Chart> blockCharts(const Moment& shown) {
    const Moment& moment = shown.all();
    std::vector<Chart> charts;
    const std::string whyEmpty = whyNoPool(moment);
    if (whyEmpty.empty()) {
        const PoolRecord& pool = *moment.record->pool;
        const Leases all = moment.occupancy->during(stepsAround(moment));
        if (const size_t group = groupOf(pool.keys, moment.layer); group < pool.keys.size()) {
            const auto sheet =
                std::make_shared<const Sheet>(Sheet(all, {Kind::Block, Kind::SharedBlock, Kind::Copy}, group));
            charts.push_back(placesChart(moment, sheet, false, pool.keys[group].layers));
        }
        if (const size_t group = groupOf(pool.states, moment.layer); group < pool.states.size()) {
            const auto sheet = std::make_shared<const Sheet>(Sheet(all, {Kind::State}, group));
            charts.push_back(placesChart(moment, sheet, true, pool.states[group].layers));
        }
    }
    if (charts.empty())
        charts.push_back({.whyEmpty = whyEmpty.empty() ? "The trace holds no blocks of this step." : whyEmpty});
    if (charts.front().problem.empty()) std::swap(charts.front().problem, charts.back().problem);
    return charts;
}

Chart laneChart(const Moment& shown) {
    const Moment& moment = shown.all();
    if (std::string why = whyNoPool(moment); !why.empty()) return {.whyEmpty = std::move(why)};
    const auto sheet = std::make_shared<const Sheet>(
        Sheet(moment.occupancy->during(stepsAround(moment)), {Kind::Prefill, Kind::Decode}, 0));
    Chart chart = chartOf(moment, *sheet, "request");
    chart.note = fmt::format("{} in this step. Click a lane to see it alone",
                             countOf(moment.record->fed > 0 ? std::ssize(moment.record->sequences) : 0, "request"));
    for (const Finding& finding : moment.verdict->findings) {
        if (finding.request && isError(finding))
            chart.patches.push_back({only(finding.step), only(*finding.request), Ink::Wrong});
    }
    if (shown.request && chart.y.all.contains(*shown.request)) {
        chart.selected.push_back({chart.x.all, only(*shown.request)});
        frame(chart, *shown.request, chart.x.shown.end);
    }
    chart.spotAt = [sheet, steps = stepsAround(moment)](int64_t step, int64_t request) -> Spot {
        if (!steps.contains(step) || sheet->latestAt(steps.end, request) == nullptr) return {};
        const Lease* found = sheet->at(step, request);
        const char* what = found == nullptr               ? "not in the batch"
                           : found->kind == Kind::Prefill ? "fed its prompt"
                                                          : "fed what it generated";
        return {.text = fmt::format("step {}, request {}: {}", step, request, what), .step = step, .request = request};
    };
    return chart;
}

}  // namespace genscope
