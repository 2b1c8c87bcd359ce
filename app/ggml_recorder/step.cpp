#include "app/ggml_recorder/step.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "app/ggml_recorder/nodes.h"
#include "core/base/mapped_file.h"
#include "core/base/strings.h"

namespace genscope::ggml {
namespace {

constexpr double kUnquantisedBits = 16;
constexpr int64_t kSummary = StreamCapture::kWidth;

/// The host has several kinds of buffer, such as CPU_Mapped and CPU_REPACK.
std::string deviceOf(const Tensor& weight) {
    const std::string name = functions().nameOfBuffer(weight.buffer);
    return weight.isOnHost() || name.starts_with("CPU") ? "CPU" : name;
}

class WeightTally {
public:
    explicit WeightTally(ModelInfo& model) : model_(model) {}

    void add(const Tensor& weight, std::vector<Holding>& holdings) {
        if (weight.buffer == nullptr || weight.count() == 0 || !counted_.insert(&weight).second) return;
        const std::string device = deviceOf(weight);
        if (std::ranges::count(model_.devices, device, &DeviceInfo::name) == 0)
            model_.devices.push_back({device, "a backend of ggml"});
        auto holding = std::ranges::find(holdings, device, &Holding::device);
        (holding == holdings.end() ? holdings.emplace_back(device, 0) : *holding).bytes += weight.bytes();
        model_.parameters += weight.count();
        hasBrainFloats_ |= weight.typeName() == "bf16";
        // Measured on llama.cpp's types: Q8_0 is off by 0.55%, and Q4_0 by 8.8%.
        if (weight.bitsPerValue() < kUnquantisedBits)
            errors_ += static_cast<double>(weight.count()) * 2 * std::exp2(-weight.bitsPerValue());
    }

    /// ggml rounds the other operand of a product to the weight's own kind of number, and caches to half precision.
    void finish(bool hasQuantisedCache) {
        model_.dtype = errors_ > 0 || hasQuantisedCache ? "int8" : hasBrainFloats_ ? "bfloat16" : "float16";
        model_.weightError = errors_ / static_cast<double>(std::max<int64_t>(model_.parameters, 1));
    }

private:
    ModelInfo& model_;
    std::set<const Tensor*> counted_;
    double errors_ = 0;
    bool hasBrainFloats_ = false;
};

LayerInfo layerOf(const Graph& graph, const ModelFile& file, size_t index) {
    const GraphLayer& own = graph.layers[index];
    LayerInfo layer{.name = fmt::format("blk.{}", index)};
    const auto has = [&](const char* part) {
        return std::ranges::any_of(own.weights,
                                   [&](const Tensor* each) { return each->name().find(part) != std::string::npos; });
    };
    if (own.isRecurrent) {
        layer.mask = kRecurrent;
        layer.blocks.push_back({"recurrence", "ssm"});
    }
    if (own.group) {
        const auto window = file.integer(".attention.sliding_window");
        const bool isLimited = *own.group != graph.fullGroup();
        layer.mask = !isLimited ? kFullAttention : window > 0 ? kSlidingAttention : "chunked_attention";
        if (isLimited && window > 0) layer.window = window;
        layer.mayHaveWindow = graph.groups.size() == 1 && window > 0;
        layer.blocks.push_back({"attention", "attn"});
    }
    if (has(".ffn_")) layer.blocks.push_back({own.hasExperts ? "moe" : "mlp", "ffn"});
    if (own.middle != nullptr) layer.parts = {own.group ? "attn" : "ssm", "ffn"};
    return layer;
}

bool hasQuantisedCache(const Graph& graph) {
    const auto isQuantised = [](const Tensor* cache) {
        return cache != nullptr && cache->bitsPerValue() < kUnquantisedBits;
    };
    return isQuantised(graph.firstCache()) || isQuantised(graph.values);
}

/// Columns `first` to `first + count` of each token's summary, in the record's order.
void appendInOrder(std::vector<float>& target, std::span<const float> summaries, std::span<const int64_t> order,
                   int64_t first, int64_t count) {
    for (const int64_t token : order)
        std::ranges::copy(summaries.subspan((token * kSummary) + first, count), std::back_inserter(target));
}

void addLayers(const Graph& graph, void* scheduler, const ModelInfo& model, std::span<const int64_t> order,
               const StreamCapture& captured, StepRecord& record) {
    const std::vector<float> unread(record.fed * kSummary, -1);
    record.layers.resize(graph.layers.size());
    record.parts.values.reserve(2 * graph.layers.size() * unread.size());
    for (size_t index = 0; index < graph.layers.size(); ++index) {
        const GraphLayer& own = graph.layers[index];
        const StreamCapture::Layer& taken = captured.layers()[index];
        LayerRecord& layer = record.layers[index];
        layer.layer = static_cast<int64_t>(index);
        layer.mask = own.group;
        layer.shards.resize(1);
        layer.shards[0].device = backendOf(scheduler, own.output);
        layer.nonFinite = taken.nonFinite;
        for (FloatArray* each : {&layer.projection, &layer.norm}) {
            each->shape.clear();
            each->values.clear();
        }
        if (own.group) record.masks[*own.group].kind = model.layers[index].mask;
        if (!taken.output.empty()) {
            layer.projection.shape = {1, record.fed, kProjections};
            layer.norm.shape = {1, record.fed};
            appendInOrder(layer.projection.values, taken.output, order, 0, kProjections);
            appendInOrder(layer.norm.values, taken.output, order, kProjections, 1);
        }
        for (size_t part = 0; part < model.layers[index].parts.size(); ++part)
            appendInOrder(record.parts.values, taken.parts.at(part).empty() ? std::span(unread) : taken.parts.at(part),
                          order, 0, kSummary);
        const std::string& device = layer.shards[0].device;
        const std::string& before = record.layers[index > 0 ? index - 1 : 0].shards[0].device;
        if (before != device)
            record.transfers.push_back({"hidden states", before, device, 4 * model.width * record.fed, layer.layer});
    }
    if (!record.parts.values.empty())
        record.parts.shape = {std::ssize(record.parts.values) / record.fed / kSummary, 1, record.fed, kSummary};
}

std::optional<int64_t> lastOutputOf(const Fed& fed, const Sequences::Run& run) {
    std::optional<int64_t> last;
    for (int64_t row = 0; row < std::ssize(fed.outputs); ++row) {
        if (std::ranges::binary_search(run.tokens, fed.outputs[row]) &&
            (!last || fed.outputs[row] > fed.outputs[*last]))
            last = row;
    }
    return last;
}

}  // namespace

ModelInfo modelOf(const Graph& graph, const ModelFile& file) {
    ModelInfo model{
        .name = file.path.empty() ? "a model of llama.cpp" : toUtf8Lossy(file.path.filename().string()),
        .path = file.path,
        .family = file.text("general.architecture"),
        .positions = graph.positions == nullptr  ? "none"
                     : graph.hasLearnedPositions ? "learned"
                                                 : "rotary",
        .width = file.integer(".embedding_length").value_or(graph.table != nullptr ? graph.table->sizes[0] : 0),
        .vocabulary = graph.logits != nullptr ? graph.logits->sizes[0] : std::ssize(file.tokens),
        .context = file.integer(".context_length")};
    model.tokens.bos = file.integer("tokenizer.ggml.bos_token_id");
    model.tokens.eos = file.integer("tokenizer.ggml.eos_token_id");
    model.tokens.addsBos = file.settings.contains("tokenizer.ggml.add_bos_token") &&
                           file.settings.at("tokenizer.ggml.add_bos_token") == "true";
    if (model.tokens.eos) model.eosIds = {*model.tokens.eos};
    model.isGguf = true;
    if (!file.path.empty()) model.weightsDigest = sampleDigestOf(file.path);
    WeightTally tally(model);
    for (const Tensor* weight : graph.outerWeights)
        tally.add(*weight, weight->name().starts_with("output") ? model.headWeights : model.embeddingWeights);
    for (size_t index = 0; index < graph.layers.size(); ++index) {
        LayerInfo& layer = model.layers.emplace_back(layerOf(graph, file, index));
        for (const Tensor* weight : graph.layers[index].weights) tally.add(*weight, layer.weights);
    }
    tally.finish(hasQuantisedCache(graph));
    return model;
}

ModelContents contentsOf(const Graph& graph, const ModelFile& file) {
    ModelContents contents{.chatTemplate = file.text("tokenizer.chat_template")};
    const std::string family = file.text("general.architecture");
    for (const auto& [key, value] : file.settings) {
        if (key.starts_with(family + ".")) contents.config[key] = value;
        if (key.starts_with("tokenizer.ggml.")) contents.tokenizer[key] = value;
    }
    std::set<std::string_view> types;
    for (const GraphLayer& layer : graph.layers) {
        for (const Tensor* weight : layer.weights) types.insert(weight->typeName());
    }
    contents.config["used.weight_types"] = fmt::format("\"{}\"", fmt::join(types, ", "));
    if (graph.groups.empty()) return contents;
    const KeyGroup& full = graph.groups[graph.fullGroup()];
    contents.config["used.flash_attn"] = fmt::to_string(graph.hasFusedAttention);
    contents.config["used.cache_type_k"] = fmt::format("\"{}\"", full.keys->typeName());
    if (graph.values != nullptr) contents.config["used.cache_type_v"] = fmt::format("\"{}\"", graph.values->typeName());
    if (full.rotation != nullptr) {
        contents.config["used.rope_freq_base"] = fmt::to_string(full.rotation->realParameter(5));
        contents.config["used.rope_freq_scale"] = fmt::to_string(full.rotation->realParameter(6));
    }
    return contents;
}

std::vector<LostSetting> lostSettingsOf(const Graph& graph, const ModelFile& file) {
    const Tensor* rotation = graph.groups.empty() ? nullptr : graph.groups[graph.fullGroup()].rotation;
    const std::string prefix = file.text("general.architecture") + ".rope.";
    std::vector<LostSetting> lost;
    const auto look = [&](const char* key, const char* usedName, auto valueOf) {
        const auto stored = file.settings.find(prefix + key);
        const double due = stored == file.settings.end() ? 0 : std::strtod(stored->second.c_str(), nullptr);
        const auto hasIt = [&](const Tensor* node) {
            return node->op() == "ROPE" && std::abs(valueOf(*node) / due - 1) < 1e-4;
        };
        if (rotation != nullptr && due > 0 && std::ranges::none_of(graph.nodes, hasIt))
            lost.push_back(
                {stored->first, fmt::format("{:.7g}", due), usedName, fmt::format("{:.7g}", valueOf(*rotation))});
    };
    look("freq_base", "a RoPE base", [](const Tensor& node) { return node.realParameter(5); });
    if (file.text(prefix + "scaling.type") != "none")
        look("scaling.factor", "a RoPE scaling factor", [](const Tensor& node) { return 1 / node.realParameter(6); });
    return lost;
}

std::vector<int64_t> lastOutputsOf(const Fed& fed, std::span<const Sequences::Run> runs) {
    std::vector<int64_t> rows;
    for (const Sequences::Run& run : runs) {
        if (const auto row = lastOutputOf(fed, run)) rows.push_back(*row);
    }
    return rows;
}

StepRecord recordOf(const Graph& graph, void* scheduler, const ModelInfo& model, const Fed& fed, Sequences::Step step,
                    const StreamCapture& captured, std::vector<LayerRecord> spare) {
    StepRecord record{{.cache = 0,
                       .rows = 1,
                       .fed = fed.size(),
                       .origins = {std::move(step.origins)},
                       .chosen = {kNoToken},
                       .isServed = true}};
    std::vector<int64_t> order;
    auto top = captured.tops().begin();
    for (const Sequences::Run& run : step.runs) {
        SequenceRecord& sequence = record.sequences.emplace_back(run.record);
        std::ranges::copy(run.tokens, std::back_inserter(order));
        const auto row = lastOutputOf(fed, run);
        if (!row || top == captured.tops().end()) continue;
        const auto offset = std::ranges::find(run.tokens, fed.outputs[*row]) - run.tokens.begin();
        sequence.outcome = {.choiceIndex = sequence.begin + offset, .top = *top++};
    }
    record.rowRecords = {record.sequences.back().outcome.value_or(RowRecord())};
    record.ids.shape = {1, record.fed};
    for (const int64_t token : order) {
        if (!fed.rows.empty())
            record.embeddings.push_back(
                {.index = std::ssize(record.ids.values), .digest = fed.rows[token], .computed = true});
        record.ids.values.push_back(fed.ids[token]);
        if (!fed.positions.empty()) record.positions.values.push_back(fed.positions[token]);
    }
    // The patches of an image have a position on each of several axes.
    if (!fed.rows.empty() && graph.positions != nullptr && graph.positions->count() > fed.size())
        record.appliedPositions = {{1, record.fed}, std::vector<int64_t>(record.fed, -1)};
    record.masks = std::move(step.masks);
    record.pool = std::move(step.pool);
    record.layers = std::move(spare);
    addLayers(graph, scheduler, model, order, captured, record);
    const auto seesAhead = [&](const MaskRecord& mask) {
        return !mask.runs[0].empty() && mask.runs[0].back().end > record.sequences[0].past + 1;
    };
    if (!fed.rows.empty() && std::ranges::any_of(record.masks, seesAhead))
        record.seesAhead = "the rows of an image see one another";
    return record;
}

}  // namespace genscope::ggml
