#include "core/charts/number_charts.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/charts/slot_contents.h"

namespace genscope {
namespace {

struct Wording {
    std::string note, x, y, value;
};

Wording wordingOf(const PinnedTensor& tensor) {
    const std::string head = fmt::format("Layer {}, head {}", tensor.layer, tensor.head);
    if (tensor.name == "state") return {head + ", after the step", "state dimension", "channel", "value"};
    if (tensor.name == "attention")
        return {head, "key slot (blank keys are hidden by the mask)", "query slot", "weight"};
    if (tensor.name == "lens") return {"What each layer would predict", "rank", "layer", "probability"};
    return {fmt::format("Layer {}: the last inputs of its convolution", tensor.layer), "channel", "tap (oldest first)",
            "value"};
}

using TensorPointer = std::shared_ptr<const PinnedTensor>;

/// Of the cell in the tensor's values.
int64_t placeOf(const PinnedTensor& tensor, int64_t x, int64_t y) {
    return ((y - tensor.origin[0]) * tensor.values.shape[1]) + x - tensor.origin[1];
}

/// `key 3, "fox" (prompt)`
std::string slotWithToken(const char* noun, int64_t slot, const Moment& moment) {
    const std::string token = describeSlot(moment, moment.step(), slot);
    return fmt::format("{} {}{}{}", noun, slot, token.empty() ? "" : ", ", token);
}

/// The keys that the last query weighs most, strongest first.
std::vector<int64_t> strongestKeys(const PinnedTensor& weights, Range keys, int64_t query) {
    constexpr size_t kMostNamed = 5;
    constexpr float kLeastWeight = 0.02F;
    const auto weightOf = [&](int64_t key) { return weights.values.values[placeOf(weights, key, query)]; };
    std::vector<int64_t> strongest;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
        if (weightOf(key) >= kLeastWeight) strongest.push_back(key);
    }
    std::ranges::stable_sort(strongest, std::greater(), weightOf);
    strongest.resize(std::min(strongest.size(), kMostNamed));
    return strongest;
}

void dressAttention(Chart& chart, const Moment& moment, const TensorPointer& weights) {
    const Range keys = chart.x.all;
    const Range queries = chart.y.all;
    chart.heat.decades = 3;
    chart.x.tokensIn = chart.y.tokensIn = [moment](Range slots) { return tokensInSlots(moment, slots); };
    chart.x.followed = chart.y.followed = only(queries.end - 1);
    chart.y.leastPixels = queries.size() > 24 ? 12 : 0;
    chart.x.peaks = strongestKeys(*weights, keys, queries.end - 1);
    if (!chart.x.peaks.empty()) {
        const int64_t key = chart.x.peaks[0];
        chart.note += fmt::format(". The last query gives {:.2f} to {}",
                                  weights->values.values[placeOf(*weights, key, queries.end - 1)],
                                  slotWithToken("key", key, moment));
    }
    chart.spotAt = [=](int64_t key, int64_t query) -> Spot {
        if (!keys.contains(key) || !queries.contains(query)) return {};
        const float weight = weights->values.values[placeOf(*weights, key, query)];
        return {
            .text = fmt::format("{}\n{}\n{}", slotWithToken("query", query, moment), slotWithToken("key", key, moment),
                                std::isnan(weight) ? "hidden by the mask" : fmt::format("weight {:.5g}", weight)),
            .slot = key};
    };
    chart.lightFor = [queries](int64_t slot) { return std::vector<Patch>{{only(slot), queries}}; };
}

void dressLens(Chart& chart, const Moment& moment, const TensorPointer& lens) {
    const Range ranks = chart.x.all;
    const Range layers = chart.y.all;
    chart.cellText = [=](int64_t rank, int64_t layer) {
        const int64_t id = lens->tokens[placeOf(*lens, rank, layer)];
        return moment.spell ? moment.spell(id) : moment.tokenText(id, moment.record->model);
    };
    // The last layers hold the answer, so the first ones give way.
    chart.y.leastPixels = 12;
    chart.selected = {{ranks, only(moment.layer)}};
    const auto bestAt = [&](int64_t layer) { return lens->tokens[placeOf(*lens, ranks.begin, layer)]; };
    int64_t since = layers.end - 1;
    while (since > layers.begin && bestAt(since - 1) == bestAt(since)) --since;
    chart.note += fmt::format(". \"{}\" leads from layer {}", chart.cellText(ranks.begin, since), since);
    chart.spotAt = [=, tokenAt = chart.cellText](int64_t rank, int64_t layer) -> Spot {
        if (!ranks.contains(rank) || !layers.contains(layer)) return {};
        return {.text = fmt::format("layer {}, rank {}: \"{}\", {:.1f}%", layer, rank, tokenAt(rank, layer),
                                    100 * lens->values.values[placeOf(*lens, rank, layer)]),
                .layer = layer};
    };
}

}  // namespace

Chart tensorChart(const Moment& moment, const PinnedTensor& tensor) {
    if (tensor.values.values.empty()) return {.whyEmpty = "The step did not produce these numbers."};
    const Wording wording = wordingOf(tensor);
    const Range lines{tensor.origin[0], tensor.origin[0] + tensor.values.shape[0]};
    const Range columns{tensor.origin[1], tensor.origin[1] + tensor.values.shape[1]};
    Chart chart{.note = wording.note, .heat = {tensor.values, wording.value}};
    chart.x = {wording.x, columns, columns};
    chart.y = {wording.y, lines, lines};
    const auto shared = std::make_shared<const PinnedTensor>(tensor);
    chart.spotAt = [=](int64_t x, int64_t y) -> Spot {
        if (!columns.contains(x) || !lines.contains(y)) return {};
        return {fmt::format("{} {}, {} {}: {:.5g}", wording.y, y, wording.x, x,
                            shared->values.values[placeOf(*shared, x, y)])};
    };
    if (tensor.name == "attention") dressAttention(chart, moment, shared);
    if (!tensor.tokens.empty()) dressLens(chart, moment, shared);
    nameRow(chart, tensor.row, moment.record->rows);
    return chart;
}

}  // namespace genscope
