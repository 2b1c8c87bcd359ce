#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/charts/chart.h"

namespace genscope {
namespace {

const StateRecord* stateOf(const StepRecord& step, int64_t layer) {
    const LayerRecord* found = step.findLayer(layer);
    if (found == nullptr || found->shards.empty() || !found->shards[0].state) return nullptr;
    return &*found->shards[0].state;
}

float figureOf(const StateRecord* state, StateFigure figure, int64_t row, int64_t head) {
    if (state == nullptr || state->norm.shape.empty() || head >= state->norm.shape[1]) return NAN;
    return (figure == StateFigure::Norm ? state->norm : state->change).values[row * state->norm.shape[1] + head];
}

/// Mamba has thousands of channels and no heads, so the trace sums them up in bands.
const char* unitOf(const StateRecord& state) {
    return state.shape.size() > 1 && state.norm.shape.size() == 2 && state.shape[1] != state.norm.shape[1]
               ? "band of channels"
               : "head";
}

Chart overview(const Moment& moment, StateFigure figure, const std::vector<int64_t>& layers, int64_t heads,
               int64_t selected) {
    const StepRecord& step = *moment.record;
    const StateRecord* state = stateOf(step, selected);
    const char* unit = state != nullptr ? unitOf(*state) : "head";
    Chart chart{.note = state != nullptr
                            ? fmt::format("Layer {}: {} {}", selected, state->dtype, formatShape(state->shape))
                            : ""};
    chart.x = {unit, {0, heads}, {0, heads}};
    chart.y = {"layer", {0, std::ssize(layers)}, {0, std::ssize(layers)}, {}, true};
    chart.heat = {{{std::ssize(layers), heads}}, figure == StateFigure::Norm ? "norm" : "change", 9};
    for (int64_t line = 0; line < std::ssize(layers); ++line) {
        chart.y.names[line] = std::to_string(layers[line]);
        const StateRecord* ofLine = stateOf(step, layers[line]);
        for (int64_t head = 0; head < heads; ++head)
            chart.heat.values.values.push_back(figureOf(ofLine, figure, moment.row, head));
        if (layers[line] == selected) chart.selected = {{only(std::min(moment.head, heads - 1)), only(line)}};
    }
    chart.x.followed = chart.selected.at(0).x;
    chart.y.followed = chart.selected.at(0).y;
    chart.spotAt = [=](int64_t head, int64_t line) -> Spot {
        if (!Range{0, heads}.contains(head) || !Range{0, std::ssize(layers)}.contains(line)) return {};
        const StateRecord* there = stateOf(*moment.record, layers[line]);
        return {.text = fmt::format("layer {}, {} {}: norm {:.4g}, changed by {:.4g}", layers[line], unit, head,
                                    figureOf(there, StateFigure::Norm, moment.row, head),
                                    figureOf(there, StateFigure::Change, moment.row, head)),
                .layer = layers[line],
                .head = head};
    };
    return chart;
}

Chart overTime(const Moment& moment, int64_t layer, int64_t head) {
    Chart chart{.note = fmt::format("Layer {}, head {}", layer, head), .series = {{Ink::Norm}, {Ink::Change}}};
    const auto history = moment.history();
    for (const auto& step : history) {
        for (Series& line : chart.series) {
            line.x.push_back(static_cast<double>(step->step));
            line.y.push_back(figureOf(stateOf(*step, layer),
                                      line.ink == Ink::Norm ? StateFigure::Norm : StateFigure::Change, moment.row,
                                      head));
        }
    }
    const Range steps = atLeast({history.front()->step, moment.step() + 1}, 8);
    chart.x = {"step", steps, steps};
    chart.x.followed = only(moment.step());
    chart.y.label = "length";
    chart.selected = {{only(moment.step())}};
    for (const Finding& finding : moment.verdict->findings) {
        if (finding.rule != "state-continuity") continue;
        for (const Mark& mark : finding.marks) chart.patches.push_back({only(mark.step), {}, Ink::Wrong, true});
    }
    chart.spotAt = [=](int64_t number, int64_t) -> Spot {
        const auto step = std::ranges::find(history, number, [](const auto& record) { return record->step; });
        if (step == history.end()) return {};
        const StateRecord* state = stateOf(**step, layer);
        return {.text = fmt::format("step {}: norm {:.4g}, changed by {:.4g}", number,
                                    figureOf(state, StateFigure::Norm, moment.row, head),
                                    figureOf(state, StateFigure::Change, moment.row, head)),
                .step = number,
                .slot = (*step)->past + (*step)->fed - 1};
    };
    chart.lightFor = [history](int64_t slot) {
        std::vector<Patch> lit;
        for (const auto& step : history) {
            if (Range{step->past, step->past + step->fed}.contains(slot)) lit.push_back({only(step->step)});
        }
        return lit;
    };
    return chart;
}

}  // namespace

std::vector<Chart> stateCharts(const Moment& moment, StateFigure figure) {
    if (!moment.trace) return {{.whyEmpty = moment.whyNoStep}};
    const auto selected = moment.nearestLayer(true);
    if (!selected) return {{.whyEmpty = moment.model().name + " has no recurrent layers, so it keeps no SSM state."}};
    if (!moment.record) return {{.whyEmpty = moment.whyNoStep}};
    if (moment.record->pool)
        return {
            {.whyEmpty = "For an inference server, the trace records only which request owns each state. See Blocks."}};
    std::vector<int64_t> layers;
    int64_t heads = 0;
    for (int64_t layer = 0; layer < std::ssize(moment.model().layers); ++layer) {
        if (moment.model().layers[layer].mask != kRecurrent) continue;
        layers.push_back(layer);
        const StateRecord* state = stateOf(*moment.record, layer);
        if (state != nullptr && !state->norm.shape.empty()) heads = std::max(heads, state->norm.shape[1]);
    }
    const std::string problem = expectedBesideSeen(moment.findingsFor(RuleView::State), moment.step());
    if (heads == 0) {
        return {{.whyEmpty = moment.trace->session().redacted
                                 ? "The trace is redacted, so it holds no per-head figures."
                             : moment.record->failed ? "The step failed before any state was updated."
                                                     : "No state was recorded at this step.",
                 .problem = problem}};
    }
    constexpr int64_t kMostHeads = 4096;
    heads = std::min(heads, kMostHeads);
    std::vector<Chart> charts{overview(moment, figure, layers, heads, *selected),
                              overTime(moment, *selected, std::min(moment.head, heads - 1))};
    charts.front().problem = problem;
    nameRow(charts.front(), moment);
    return charts;
}

}  // namespace genscope
