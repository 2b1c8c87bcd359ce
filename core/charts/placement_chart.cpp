#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/charts/chart.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

enum Line : std::uint8_t { Title, Weights, Caches, Inputs, LinesPerLane };

struct CellNotes {
    std::string label;
    std::string readout;
};

/// Fills a chart lane by lane. Column -1 is the embedding, and the one after the last layer is the head.
class Lanes {
public:
    /// What is added from now on belongs to this trace's process.
    void beginRank(const TraceReader& trace, const ModelInfo& model) {
        rank_ = trace.session().rank ? fmt::format("rank {} ", *trace.session().rank) : "";
        for (const DeviceInfo& device : model.devices)
            devices_.push_back({rank_ + device.name, device.description, device.simulated});
    }

    int64_t lineOf(const std::string& device, Line line) {
        auto lane = std::ranges::find(devices_, rank_ + device, &DeviceInfo::name);
        if (lane == devices_.end()) lane = devices_.insert(lane, {rank_ + device, "holds no weights"});
        return (lane - devices_.begin()) * LinesPerLane + line;
    }

    void add(const std::string& device, Line line, int64_t column, Ink ink, const std::string& readout,
             const std::string& label = "") {
        const int64_t y = lineOf(device, line);
        chart.patches.push_back({only(column), only(y), ink});
        explain(column, y, readout);
        if (!label.empty()) (*notes)[{column, y}].label = label;
    }

    void explain(int64_t column, int64_t y, const std::string& text) const {
        (*notes)[{column, y}].readout += "\n" + text;
    }

    void count(const std::string& device, Line line, int64_t bytes) { bytes_[{rank_ + device, line}] += bytes; }

    void labelLanes() {
        for (int64_t lane = 0; lane < std::ssize(devices_); ++lane) {
            const DeviceInfo& device = devices_[lane];
            const int64_t top = lane * LinesPerLane;
            const std::string about = device.simulated && device.description.find("simulated") == std::string::npos
                                          ? "simulated"
                                          : device.description;
            std::string caption = about.empty() ? device.name : fmt::format("{} ({})", device.name, about);
            caption += fmt::format(": {} of weights", formatBytes(bytes_[{device.name, Weights}]));
            // A cache that was seen only through attention has no known size.
            if (const int64_t cached = bytes_[{device.name, Caches}]; cached > 0)
                caption += fmt::format(", {} of cache", formatBytes(cached));
            chart.captions.push_back({-1.5, top, caption});
            chart.y.names.insert({{top + Weights, "weights"}, {top + Caches, "cache"}, {top + Inputs, "inputs"}});
        }
        chart.y.all = chart.y.shown = {0, std::ssize(devices_) * LinesPerLane};
    }

    Chart chart;
    std::shared_ptr<std::map<std::pair<int64_t, int64_t>, CellNotes>> notes =
        std::make_shared<decltype(notes)::element_type>();

private:
    std::string rank_;
    std::vector<DeviceInfo> devices_;
    std::map<std::pair<std::string, Line>, int64_t> bytes_;
};

void addWeights(Lanes& lanes, const ModelInfo& model) {
    const auto add = [&](const std::vector<Holding>& holdings, int64_t column, Ink ink, const std::string& what) {
        for (const Holding& holding : holdings) {
            // Less than a bit for each of its weights leaves a head only its norm.
            const bool isHead = column == std::ssize(model.layers) && holdings.size() == 1;
            const bool isTied = holding.bytes == 0 ||
                                (isHead && holding.bytes / std::max<int64_t>(model.width, 1) < model.vocabulary / 8);
            lanes.add(
                holding.device, Weights, column, ink,
                fmt::format("{}: {} on {}{}", what, formatBytes(holding.bytes), holding.device,
                            isTied ? "\nIts other weights are tied, and are counted where they are first used" : ""),
                isTied ? "tied" : formatBytes(holding.bytes));
            lanes.count(holding.device, Weights, holding.bytes);
        }
    };
    add(model.embeddingWeights, -1, Ink::Dense, "weights");
    for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
        const LayerInfo& info = model.layers[layer];
        add(info.weights, layer, inkOf(info), describeKind(info));
    }
    add(model.headWeights, std::ssize(model.layers), Ink::Dense, "weights");
}

std::string describeInput(const InputRecord& input) {
    return fmt::format("{}: {} {} on {}", input.path, input.dtype, formatShape(input.shape), input.device);
}

void addShard(Lanes& lanes, const StepRecord& step, int64_t layer, const ShardRecord& shard) {
    if (const auto& kv = shard.kv; kv && kv->kind != "none") {
        const bool fits =
            kv->shape.size() != 4 || kv->keyProjection.size() != 4 || kv->shape[1] == kv->keyProjection[2];
        lanes.add(
            shard.device, Caches, layer, fits ? Ink::Cache : Ink::Wrong,
            fmt::format("{} cache, {}\n{} [rows, heads, slots, width], {}\nk_proj gives {} [rows, fed, heads, width]",
                        kv->kind, kv->dtype, formatShape(kv->shape), formatBytes(kv->bytes),
                        formatShape(kv->keyProjection)),
            kv->shape.size() == 4 ? fmt::format("{}×{}", kv->shape[1], kv->shape[2]) : "");
        lanes.count(shard.device, Caches, kv->bytes);
    }
    if (const auto& state = shard.state) {
        lanes.add(shard.device, Caches, layer, Ink::Cache,
                  fmt::format("state {} {}\nconvolution window {}, {}", state->dtype, formatShape(state->shape),
                              formatShape(state->convShape), formatBytes(state->bytes)),
                  "state");
        lanes.count(shard.device, Caches, state->bytes);
    }
    for (const int64_t index : shard.inputs) {
        const InputRecord& input = step.inputs[index];
        if (input.device == shard.device || input.shape.empty())
            lanes.add(shard.device, Inputs, layer, Ink::Input, describeInput(input));
    }
    for (const int64_t index : shard.inputs) {
        const InputRecord& input = step.inputs[index];
        if (input.device == shard.device || input.shape.empty()) continue;
        lanes.add(input.device, Inputs, layer, Ink::Wrong,
                  describeInput(input) + ", but the layer is on " + shard.device);
        lanes.add(shard.device, Inputs, layer, Ink::Expected,
                  input.path + " should be here, but is on " + input.device);
    }
}

void addTransfers(Lanes& lanes, const StepRecord& step) {
    std::set<std::tuple<int64_t, int64_t, int64_t>> drawn;
    for (const TransferRecord& sent : step.transfers) {
        const int64_t from = lanes.lineOf(sent.source, Inputs);
        const int64_t to = lanes.lineOf(sent.to, Inputs);
        const std::string text =
            fmt::format("{}: {} from {} to {}", sent.what, formatBytes(sent.bytes), sent.source, sent.to);
        lanes.explain(sent.layer, from, text);
        lanes.explain(sent.layer, to, text);
        if (!drawn.insert({sent.layer, from, to}).second) continue;
        // At the cell's edges, clear of its label: downwards on the left, upwards on the right.
        const double x = static_cast<double>(sent.layer) + (from < to ? -0.4 : 0.4);
        lanes.chart.arrows.push_back({x, static_cast<double>(from), x, static_cast<double>(to)});
    }
}

void addStep(Lanes& lanes, const StepRecord& step) {
    for (const InputRecord& input : step.inputs) {
        if (input.path == "input_ids" || input.path == "inputs_embeds")
            lanes.add(input.device, Inputs, -1, Ink::Input, describeInput(input));
    }
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            addShard(lanes, step, layer.layer, shard);
            if (!step.error || step.error->layer != layer.layer) continue;
            lanes.add(shard.device, Weights, layer.layer, Ink::Wrong, "The step failed here: " + step.error->message,
                      "failed");
        }
    }
    addTransfers(lanes, step);
}

/// Where there are too many lanes to read, those in view start with one that is wrong, or with the selected layer's.
void follow(Chart& chart) {
    const auto wrong = std::ranges::find(chart.patches, Ink::Wrong, &Patch::ink);
    const Patch cell = wrong != chart.patches.end() ? *wrong : chart.selected.empty() ? Patch() : chart.selected[0];
    const int64_t top = cell.y.begin / LinesPerLane * LinesPerLane;
    chart.x.followed = cell.x;
    chart.y.followed = {top + Weights, top + LinesPerLane};
    chart.y.leastPixels = 7.5;
}

}  // namespace

Chart placementChart(const Moment& moment) {
    if (!moment.trace) return {.whyEmpty = moment.whyNoStep};
    const ModelInfo& model = moment.model();
    const int64_t layers = std::ssize(model.layers);
    std::vector<RankStep> ranks = moment.otherRanks;
    ranks.push_back({moment.trace, moment.record});
    std::ranges::sort(ranks, {}, [](const RankStep& rank) { return rank.trace->session().rank; });
    Lanes lanes;
    std::vector<Patch> selected;
    for (const auto& [trace, record] : ranks) {
        const ModelInfo& own = trace->model(record ? record->model : 0);
        lanes.beginRank(*trace, own);
        addWeights(lanes, own);
        if (record) addStep(lanes, *record);
        for (const Holding& shard :
             moment.layer < std::ssize(own.layers) ? own.layers[moment.layer].weights : std::vector<Holding>()) {
            const int64_t top = lanes.lineOf(shard.device, Weights);
            selected.push_back({only(moment.layer), {top, top + Inputs}});
        }
    }
    lanes.labelLanes();

    Chart chart = std::move(lanes.chart);
    chart.x = {"layer", {-1, layers + 1}, {-1, layers + 1}, {{-1, "embed"}, {layers, "head"}}};
    chart.y.label = "device";
    chart.y.namesOnly = true;
    chart.selected = std::move(selected);
    follow(chart);
    if (moment.record) {
        int64_t bytes = 0;
        for (const TransferRecord& sent : moment.record->transfers) bytes += sent.bytes;
        const int64_t count = std::ssize(moment.record->transfers);
        chart.note = count == 0 ? "No tensor was copied between devices"
                                : countOf(count, "transfer") + ", " + formatBytes(bytes);
        chart.problem = expectedBesideSeen(moment.findingsFor(RuleView::Placement), moment.step());
    }
    chart.cellText = [notes = lanes.notes](int64_t x, int64_t y) {
        return notes->contains({x, y}) ? notes->at({x, y}).label : "";
    };
    chart.spotAt = [notes = lanes.notes, layers](int64_t x, int64_t y) -> Spot {
        if (!notes->contains({x, y})) return {};
        const bool isLayer = Range{0, layers}.contains(x);
        const std::string column = isLayer ? fmt::format("layer {}", x) : x < 0 ? "embedding" : "head";
        return {.text = column + notes->at({x, y}).readout, .layer = isLayer ? std::optional(x) : std::nullopt};
    };
    return chart;
}

}  // namespace genscope
