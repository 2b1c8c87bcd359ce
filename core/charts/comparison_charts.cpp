#include "core/charts/comparison_charts.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

constexpr int64_t kCellsInDecade = 24;
constexpr float kLeast = 1e-8F;

/// The parts where they could be read, and otherwise their layer as a whole.
std::vector<size_t> stagesShown(const TraceDiff& diff) {
    std::vector<size_t> shown;
    for (size_t stage = 0; stage < diff.errors.typical.size(); ++stage) {
        const bool followsParts = diff.stages[stage].kind == Stage::Kind::Layer && !shown.empty() &&
                                  diff.stages[shown.back()].kind == Stage::Kind::Part &&
                                  diff.stages[shown.back()].layerInB == diff.stages[stage].layerInB;
        const bool isWrong = diff.errors.first && diff.errors.first->stage == stage;
        if (!std::isnan(diff.errors.typical[stage]) && (!followsParts || isWrong)) shown.push_back(stage);
    }
    return shown;
}

}  // namespace

Chart partsChart(const std::shared_ptr<const Explanation>& told) {
    const TraceDiff& diff = told->diff;
    const std::vector<size_t> shown = stagesShown(diff);
    if (shown.empty()) return {.whyEmpty = "The two were fed the same tokens at no position that has numbers."};
    float least = 1;
    for (const size_t stage : shown)
        least = std::min(
            {least, std::max(diff.errors.typical[stage], diff.errors.limits[stage] / 100), diff.errors.limits[stage]});
    // The top is 200%, and the bottom a whole decade.
    const auto cellOf = [](float distance) {
        return std::lround((std::log10(2.0) - std::log10(std::clamp(distance, kLeast, 2.0F))) * kCellsInDecade);
    };
    const int64_t decades = std::max(std::lround(std::ceil(-std::log10(std::max(least, kLeast) / 2))), 2L);
    const int64_t bottom = cellOf(std::pow(10.0F, static_cast<float>(-decades))) + 1;
    Chart chart{.note = "The error in what each part adds"};
    chart.x = {.label = "layer", .all = {0, std::ssize(shown)}, .shown = {0, std::ssize(shown)}, .namesOnly = true};
    chart.y = {.label = "distance", .all = {0, bottom}, .shown = {0, bottom}, .namesOnly = true};
    for (int64_t decade = 0; decade <= decades; ++decade) {
        const float distance = std::pow(10.0F, static_cast<float>(-decade));
        chart.y.names[cellOf(distance)] = formatDistance(distance);
    }
    const int64_t everyNth = std::ssize(diff.stages) / 48 + 1;
    for (int64_t bar = 0; bar < std::ssize(shown); ++bar) {
        const Stage& stage = diff.stages[shown[bar]];
        const float distance = diff.errors.typical[shown[bar]];
        const float limit = diff.errors.limits[shown[bar]];
        const bool isOver = diff.errors.first && shown[bar] >= diff.errors.first->stage && distance > limit;
        const bool isFirst = diff.errors.first && shown[bar] == diff.errors.first->stage;
        const Patch patch{only(bar),
                          {std::min(cellOf(distance), bottom - 1), bottom},
                          isOver ? Ink::Error : Ink::Rounding,
                          isOver && !isFirst};
        chart.patches.push_back(patch);
        chart.patches.push_back({only(bar), only(std::min(cellOf(limit), bottom - 1)), Ink::Limit});
        if (isFirst) chart.note = fmt::format("The error in what each part adds. It starts at {}", stage.name);
        const bool opensLayer = bar == 0 || diff.stages[shown[bar - 1]].layerInB != stage.layerInB ||
                                !diff.stages[shown[bar - 1]].isInLayer();
        if (stage.isInLayer() && opensLayer && stage.layerInB % everyNth == 0)
            chart.x.names[bar] = std::to_string(stage.layerInB);
        if (!stage.isInLayer()) chart.x.names[bar] = stage.kind == Stage::Kind::Input ? "in" : "head";
    }
    chart.spotAt = [told, shown](int64_t bar, int64_t) -> Spot {
        if (!Range{0, std::ssize(shown)}.contains(bar)) return {};
        const Stage& stage = told->diff.stages[shown[bar]];
        const StageErrors& errors = told->diff.errors;
        return {
            .text = fmt::format("{}: {} apart, and rounding explains {}", stage.name,
                                formatDistance(errors.typical[shown[bar]]), formatDistance(errors.limits[shown[bar]])),
            .layer = stage.isInLayer() ? std::optional(stage.layerInB) : std::nullopt};
    };
    return chart;
}

Chart differenceChart(const std::shared_ptr<const Explanation>& told, int64_t row) {
    const TraceDiff& diff = told->diff;
    auto byPosition = std::make_shared<std::vector<const ComparedPosition*>>();
    int64_t rows = 0;
    for (const ComparedPosition& compared : diff.positions) {
        rows = std::max(rows, compared.row + 1);
        if (compared.row != row) continue;
        byPosition->resize(std::max(std::ssize(*byPosition), compared.position + 1));
        (*byPosition)[compared.position] = &compared;
    }
    if (byPosition->empty() || !diff.hasLayers)
        return {.whyEmpty = "No layer of this row ran on the same tokens in both."};
    const int64_t layers = diff.stages[diff.stages.size() - 2].layerInB + 1;
    const int64_t count = std::ssize(*byPosition);
    Chart chart{.note = "Blank cells agree, or were not fed the same tokens",
                .heat = {{{layers, count}, std::vector<float>(layers * count, NAN)}, "distance", 3}};
    chart.x = {"position", {0, count}, {0, count}};
    chart.y = {"layer", {0, layers}, {0, layers}};
    const size_t firstWrong = diff.errors.first ? diff.errors.first->stage : diff.stages.size();
    for (const ComparedPosition* compared : *byPosition) {
        for (size_t stage = firstWrong; compared != nullptr && stage < compared->distances.size(); ++stage) {
            if (!diff.stages[stage].isInLayer() || !(compared->distances[stage] > diff.errors.limits[stage])) continue;
            float& cell = chart.heat.values.values[diff.stages[stage].layerInB * count + compared->position];
            cell = std::fmax(cell, std::min(compared->distances[stage], 2.0F));
        }
    }
    if (const auto& first = diff.first; first && first->row == row && first->position) {
        chart.selected = {{only(*first->position), first->layer && first->stage ? only(*first->layer) : chart.y.all}};
        constexpr int64_t kShownBefore = 8;
        constexpr int64_t kShownAfter = 64;
        chart.x.followed = only(*first->position);
        chart.x.shown = {std::max<int64_t>(*first->position - kShownBefore, 0),
                         std::min(count, *first->position + kShownAfter)};
    }
    nameRow(chart, row, rows);
    chart.spotAt = [told, byPosition, heat = chart.heat.values](int64_t position, int64_t layer) -> Spot {
        const bool isInside = Range{0, heat.shape[1]}.contains(position) && Range{0, heat.shape[0]}.contains(layer);
        const ComparedPosition* compared = isInside ? (*byPosition)[position] : nullptr;
        if (compared == nullptr) return {};
        const float distance = heat.values[layer * heat.shape[1] + position];
        return {.text = fmt::format("position {} (step {}), layer {}: {}", position, compared->stepInB, layer,
                                    compared->distances.empty() ? "the tokens have parted"
                                    : std::isnan(distance)      ? "the two agree"
                                                           : "what it adds differs by " + formatDistance(distance)),
                .step = compared->stepInB,
                .layer = layer};
    };
    return chart;
}

std::string tokenTextIn(const Explanation& told, size_t side, int64_t id) {
    const auto piece = told.pieces.at(side).find(id);
    return id == kNoToken                        ? "embedding"
           : piece == told.pieces.at(side).end() ? std::to_string(id)
                                                 : printable(piece->second);
}

std::vector<NextToken> nextTokensOf(const Explanation& told) {
    std::map<int64_t, NextToken> byId;
    for (size_t side = 0; side < 2; ++side) {
        const TopK& top = told.diff.predictions.at(side);
        for (size_t rank = 0; rank < std::min(top.ids.size(), top.probabilities.size()); ++rank) {
            NextToken& line = byId[top.ids[rank]];
            line.text = tokenTextIn(told, side, top.ids[rank]);
            line.probabilities.at(side) = top.probabilities[rank];
        }
    }
    std::vector<NextToken> lines;
    lines.reserve(byId.size());
    for (auto& entry : byId) lines.push_back(std::move(entry.second));
    std::ranges::stable_sort(lines, std::greater(), [](const NextToken& each) {
        return std::fmax(std::fmax(each.probabilities[0].value_or(0), each.probabilities[1].value_or(0)), 0.0F);
    });
    return lines;
}

}  // namespace genscope
