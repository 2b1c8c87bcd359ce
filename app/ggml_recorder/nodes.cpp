#include "app/ggml_recorder/nodes.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/trace/held_tensor.h"

namespace genscope::ggml {
namespace {

using Sources = decltype(Tensor::sources);

std::vector<std::string> argumentsOf(const Tensor& node, const Sources& sources) {
    const std::string_view op = node.op();
    std::vector<std::string> arguments;
    const auto add = [&](const char* name, size_t index) {
        arguments.push_back(fmt::format("{}={}", name, node.realParameter(index)));
    };
    if (op == "ROPE") {
        arguments = {fmt::format("n_dims={}", node.parameters[1]), fmt::format("mode={}", node.parameters[2])};
        add("freq_base", 5);
        add("freq_scale", 6);
    }
    if (op == "FLASH_ATTN_EXT" || op == "SOFT_MAX" || op == "SCALE") add("scale", 0);
    if (op.ends_with("NORM")) add("eps", 0);
    for (const Tensor* source : sources) {
        if (source != nullptr && source->root().isLeaf() && !source->root().isInput())
            addOnce(arguments, fmt::format("{} in {}", toUtf8Lossy(source->root().name()), source->typeName()));
    }
    return arguments;
}

std::string callOf(const Tensor& node, const Sources& sources) {
    const std::vector<std::string> arguments = argumentsOf(node, sources);
    return std::string(node.op()) + (arguments.empty() ? "" : fmt::format(" ({})", fmt::join(arguments, ", ")));
}

std::string lowered(std::string_view name) {
    std::string text(name);
    std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
    return text;
}

/// The axes of one token's values, if the node has those of each token in a row.
std::optional<Shape> shapeOfToken(const Tensor& node, int64_t tokens) {
    if (node.typeName() != "f32" || node.count() == 0 || node.bytes() != 4 * node.count()) return std::nullopt;
    int64_t outer = 1;
    auto size = node.sizes.rbegin();
    while (outer < tokens && size + 1 != node.sizes.rend()) outer *= *size++;
    Shape shape;
    std::copy_if(size, node.sizes.rend(), std::back_inserter(shape), [](int64_t each) { return each > 1; });
    return outer == tokens && !shape.empty() ? std::optional(shape) : std::nullopt;
}

/// What a node without values of its own hands on.
struct Lineage {
    std::set<int64_t> inputs;         // operations
    std::vector<std::string> passed;  // what was computed since those

    void merge(const Lineage& other) {
        inputs.insert(other.inputs.begin(), other.inputs.end());
        for (const std::string& each : other.passed) addOnce(passed, each);
    }
};

StepItem itemOf(const Tensor& tensor, std::string path, const char* kind) {
    StepItem item{.path = std::move(path), .kind = kind, .label = toUtf8Lossy(tensor.name())};
    static const std::map<std::string_view, const char*> kTypes{
        {"f32", "float32"}, {"f16", "float16"}, {"bf16", "bfloat16"}, {"i32", "int32"}, {"i64", "int64"}};
    if (!kTypes.contains(tensor.typeName())) return item;
    item.dtype = kTypes.at(tensor.typeName());
    const auto first =
        std::find_if(tensor.sizes.rbegin(), tensor.sizes.rend() - 2, [](int64_t size) { return size > 1; });
    item.shape.assign(first, tensor.sizes.rend());
    item.origin.resize(item.shape.size());
    for (size_t axis = item.shape.size(); axis-- > 0;) item.axes.push_back(fmt::format("ne{}", axis));
    return item;
}

/// llama.cpp leaves most inputs without a name.
std::string labelOfInput(const Graph& graph, const Tensor& input) {
    if (&input == graph.positions) return "positions";
    if (&input == graph.outputs) return "tokens that get logits";
    return std::ranges::count(graph.groups, &input, &KeyGroup::cells) > 0 ? "cells of the keys"
                                                                          : toUtf8Lossy(input.name());
}

}  // namespace

std::string backendOf(void* scheduler, const Tensor* node) {
    void* backend = node == nullptr ? nullptr : functions().backendOf(scheduler, node);
    return backend == nullptr ? "CPU" : functions().nameOfBackend(backend);
}

void captureSlice(const Graph& graph, void* scheduler, int64_t token, Stops& stops, OperationSlice& slice) {
    const Tensor* start = slice.layer == 0 ? graph.stream : graph.layers.at(slice.layer - 1).output;
    const Tensor* end = graph.layers.at(slice.layer).output;
    const auto first = std::ranges::find(graph.nodes, start);
    if (first == graph.nodes.end() || end == nullptr || !shapeOfToken(*end, graph.tokenCount())) return;
    std::unordered_map<const Tensor*, Lineage> lineages;
    for (auto at = first; at != graph.nodes.end() && (at == first || at[-1] != end); ++at) {
        const Tensor& node = **at;
        const Sources& sources = graph.sources[at - graph.nodes.begin()];
        const std::string_view op = node.op();
        Lineage lineage;
        for (const Tensor* source : sources) {
            if (source != nullptr) lineage.merge(lineages[source]);
        }
        if (at != first && lineage.inputs.empty()) continue;
        const bool isWrite = isCache(node.root()) && !node.isView();
        const auto shape = shapeOfToken(node, graph.tokenCount());
        const bool isOverCells =
            op == "SOFT_MAX" ? sources[1] != nullptr : op == "MUL_MAT" && isCache(sources[0]->root());
        // A stop between a norm and its weight would keep the two from being fused, which rounds otherwise.
        const bool isHidden = isOverCells || op.ends_with("NORM") || op.starts_with("SSM_") || op.starts_with("GATED_");
        if (node.isView() || isWrite || isHidden || !shape) {
            if (!node.isView() && !isWrite && op != "CONT") addOnce(lineage.passed, callOf(node, sources));
            lineages[isWrite ? &node.root() : &node] = std::move(lineage);
            continue;
        }
        Operation made{.name = at == first ? "" : lowered(op),
                       .inputs = {lineage.inputs.begin(), lineage.inputs.end()},
                       .scalars = argumentsOf(node, sources),
                       .dtype = "float32",
                       .isData = true,
                       .values = {*shape}};
        made.node = toUtf8Lossy(node.name());
        made.backend = backendOf(scheduler, &node);
        made.follows = std::move(lineage.passed);
        made.values.values.resize(node.count() / graph.tokenCount());
        lineages[&node] = {{std::ssize(slice.operations)}};
        stops.add(&node, [&node, &slice, token, index = slice.operations.size()] {
            std::vector<float>& values = slice.operations[index].values.values;
            std::string scratch;
            const int64_t bytes = 4 * std::ssize(values);
            std::ranges::copy(node.read(token * bytes, bytes, scratch), reinterpret_cast<char*>(values.data()));
        });
        slice.operations.push_back(std::move(made));
    }
}

void Inside::capture(const Graph& graph, Stops& stops, std::span<const std::string> paths, bool everything) {
    int64_t room = int64_t{1} << 26;  // values
    std::map<std::string, int> repeats;
    std::set<const Tensor*> inputs;
    const auto add = [&](const Tensor& tensor, StepItem item) {
        const bool isKept = std::ranges::count(paths, item.path) > 0 || (everything && tensor.count() <= room);
        if (everything && !isKept) items.remark = "The step's tensors were too large for all of them to be kept.";
        if (!isKept || item.dtype.empty())
            return items.items.push_back({item.path, item.kind, item.label, item.parent, item.layer, item.text});
        room -= tensor.count();
        const auto take = [this, &tensor, index = items.items.size()] {
            StepItem& own = items.items[index];
            FloatArray values{own.shape, tensor.values().values};
            own.peak = peakOf(values.values);
            tensors.push_back({own, std::move(values)});
        };
        items.items.push_back(std::move(item));
        tensor.isLeaf() ? take() : stops.add(&tensor, take);
    };
    const auto pathOf = [&](const std::string& module, const Tensor& tensor) {
        const std::string path = fmt::format("{}/{}", module, toUtf8Lossy(tensor.name()));
        return ++repeats[path] == 1 ? path : fmt::format("{}#{}", path, repeats[path]);
    };
    for (const Sources& sources : graph.sources) {
        for (const Tensor* source : sources) {
            if (source == nullptr || !source->isInput() || source->count() == 0 || !inputs.insert(source).second)
                continue;
            StepItem item = itemOf(*source, pathOf("input", *source), "input");
            item.label = labelOfInput(graph, *source);
            add(*source, std::move(item));
        }
    }
    int64_t layer = graph.stream != nullptr && !graph.stream->isLeaf() ? -1 : 0;
    std::optional<int64_t> parent;
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
        const Tensor& node = *graph.nodes[index];
        const bool isInLayer =
            Range{0, std::ssize(graph.layers)}.contains(layer) && graph.layers[layer].output != nullptr;
        const std::string module = isInLayer ? fmt::format("blk.{}", layer) : "model";
        const Tensor* end = isInLayer ? graph.layers[layer].output : graph.stream;
        if (isInLayer && !parent && end->count() > 0) {
            parent = std::ssize(items.items);
            StepItem item = itemOf(*end, module, "module");
            item.label = module;
            item.layer = layer;
            add(*end, std::move(item));
        }
        const bool isRead = node.op() == "PERMUTE" && isCache(node.root());
        if (node.count() > 0 && (isRead || (!node.isView() && !isCache(node.root())))) {
            StepItem item = itemOf(node, pathOf(module, isRead ? node.root() : node), isRead ? "cache" : "operation");
            item.label = isRead ? std::string(node.root().name()) : fmt::format("{} {}", node.op(), item.label);
            item.text = fmt::to_string(fmt::join(argumentsOf(node, graph.sources[index]), ", "));
            item.parent = parent;
            item.layer = isInLayer ? std::optional(layer) : std::nullopt;
            add(node, std::move(item));
        }
        if (&node == end) std::tie(layer, parent) = std::pair(layer + 1, std::nullopt);
    }
}

}  // namespace genscope::ggml
