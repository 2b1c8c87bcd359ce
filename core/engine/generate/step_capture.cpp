#include "core/engine/generate/step_capture.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/engine/device/ops.h"
#include "core/engine/generate/attention_weights.h"
#include "core/io/checkpoint.h"

namespace genscope {
namespace {

constexpr int64_t kMostWeights = int64_t{1} << 22;  // of one layer's attention

/// The file is named from the top of the source tree, where the window finds its installed copy.
SourcePlace placeOf(const std::source_location& line) {
    const std::string_view file = line.file_name();
    std::string_view function = line.function_name();
    function = function.substr(0, function.rfind('('));
    const size_t owner = function.rfind("::", function.rfind("::") - 1);
    return {std::string(file.substr(std::min(file.rfind("core/engine/"), file.size()))), line.line(),
            std::string(function.substr(owner == std::string_view::npos ? 0 : owner + 2))};
}

std::vector<float> floatsOf(const Tensor& tensor) {
    if (isFloat(tensor.dtype())) return ops::readFloats(tensor);
    const Tensor onHost = Tensor::allocate({}, tensor.dtype(), tensor.shape());
    ops::transfer(tensor, onHost);
    const std::span numbers(onHost.data<int64_t>(), onHost.count());
    return {numbers.begin(), numbers.end()};
}

const char* kindOf(const Shown& shown) {
    constexpr std::array<std::string_view, 4> kCached{"keys", "values", "state", "convolution"};
    return std::ranges::count(kCached, shown.name) > 0     ? "cache"
           : shown.module.empty() || shown.name == "input" ? "input"
                                                           : "operation";
}

}  // namespace

StepCapture::StepCapture(std::shared_ptr<const LoadedModel> model, const std::vector<std::string>& wanted, int64_t room)
    : model_(std::move(model)), wanted_(wanted.begin(), wanted.end()), room_(room) {
    for (const std::string& path : wanted) {
        if (!path.ends_with("/attention")) continue;
        for (const char* name : {"queries", "keys"}) wanted_.insert(path.substr(0, path.rfind('/') + 1) + name);
    }
}

PassObserver StepCapture::observer() {
    return {.attention = [this](const AttentionCall& call) { takeAttention(call); },
            .tap =
                [this](const Shown& shown) {
                    take(shown);
                    return false;
                }};
}

int64_t StepCapture::add(StepItem item) {
    const auto [known, isNew] = indices_.try_emplace(item.path, std::ssize(items_.items));
    if (!isNew) return known->second;
    if (item.parent && !item.layer) item.layer = items_.items[*item.parent].layer;
    items_.items.push_back(std::move(item));
    return known->second;
}

int64_t StepCapture::moduleAt(const std::string& path) {
    if (indices_.contains(path)) return indices_.at(path);
    StepItem item{.path = path, .kind = "module", .label = path};
    size_t dot = path == model_->stack ? std::string::npos : path.rfind('.');
    // A list of layers or experts is never called itself.
    if (dot != std::string::npos && parseInteger(path.substr(dot + 1))) dot = path.rfind('.', dot - 1);
    if (dot != std::string::npos) {
        item.label = path.substr(dot + 1);
        item.parent = moduleAt(path.substr(0, dot));
    }
    const auto& layers = model_->info.layers;
    const auto layer = std::ranges::find(layers, item.label, &LayerInfo::name);
    if (layer != layers.end()) item.layer = layer - layers.begin();
    return add(std::move(item));
}

void StepCapture::take(const Shown& shown) {
    const Tensor& tensor = shown.tensor;
    if (tensor.count() == 0) return;
    lastModule_ = model_->pathOf(shown.module);
    lastLine_ = shown.line;
    const std::string name(shown.name);
    const int64_t index = name == "logits" ? add({name, "operation", name})
                          : name.empty()   ? moduleAt(lastModule_)
                                         : add({lastModule_ + "/" + name, kindOf(shown), name, moduleAt(lastModule_)});
    StepItem& item = items_.items[index];
    const int64_t axis = shown.piece.axis < 0 ? tensor.rank() - 1 : shown.piece.axis;
    if (item.dtype.empty()) {
        item.place = placeOf(shown.line);
        item.dtype = nameOf(tensor.dtype());
        item.shape = tensor.shape().toShape();
        item.shape[axis] = std::max(item.shape[axis], shown.piece.whole);
        item.axes = splitList(shown.axes);
        if (item.path == kHeadModule) item.axes.back() = "token";
        for (const std::string& each : item.axes) item.origin.push_back(each == "slot" ? shown.firstSlot : 0);
        const int64_t count = Dims(item.shape).product();
        const int64_t bytes = count * sizeOf(DType::Float32);
        if (wanted_.contains(item.path) || bytes <= room_) {
            room_ -= wanted_.contains(item.path) ? 0 : bytes;
            values_[index] = std::make_shared<std::vector<float>>(count);
        }
    }
    // A cache of the wrong shape has other heads than its layer.
    if (shown.piece.first + tensor.size(static_cast<int>(axis)) > item.shape[axis]) return;
    const std::vector<float> floats = floatsOf(tensor);
    item.peak = peakOf(std::array{item.peak.value_or(0), peakOf(floats)});
    if (!values_.contains(index)) return;
    const int64_t inner = rowMajorStrides(item.shape)[axis];
    const int64_t run = inner * tensor.size(static_cast<int>(axis));
    for (int64_t outer = 0; outer * run < std::ssize(floats); ++outer) {
        std::copy_n(floats.begin() + (outer * run), run,
                    values_[index]->begin() + (((outer * item.shape[axis]) + shown.piece.first) * inner));
    }
}

void StepCapture::takeAttention(const AttentionCall& call) {
    const MaskRecord& mask = call.mask;
    if (mask.queries != call.queries.size(1) || mask.keys != call.keys.size(2) || mask.keys == 0) return;
    const Shape queries = item(lastModule_ + "/queries").shape;
    const int64_t count = std::clamp<int64_t>(kMostWeights / (queries[0] * queries[1] * mask.keys), 1, mask.queries);
    const int64_t index =
        add({.path = lastModule_ + "/attention",
             .kind = "operation",
             .label = "attention",
             .parent = moduleAt(lastModule_),
             .place = placeOf(lastLine_),
             .dtype = nameOf(DType::Float32),
             .shape = {queries[0], queries[1], count, mask.keys},
             .axes = {"row", "head", "position", "slot"},
             .origin = {0, 0, mask.queries - count, mask.firstKey},
             .wholeShape = count < mask.queries ? Shape{queries[0], queries[1], mask.queries, mask.keys} : Shape()});
    weighings_[index] = {mask, call.scale};
}

void StepCapture::finish(const StepOutline& step) {
    for (StepItem& item : items_.items) {
        const auto axis = std::ranges::find(item.axes, "position") - item.axes.begin();
        if (axis < std::ssize(item.axes))
            item.origin[axis] = step.past + std::max<int64_t>(step.fed - item.shape[axis], 0);
    }
    std::vector<FileWatch> watches;
    for (auto& [name, stored] : readWeights(model_->folder, watches)) {
        const std::string path = model_->pathOf(name);
        auto owner = indices_.end();
        for (size_t dot = path.rfind('.'); dot != std::string::npos && dot > 0 && owner == indices_.end();
             dot = path.rfind('.', dot - 1))
            owner = indices_.find(path.substr(0, dot));
        if (owner == indices_.end() || !stored.holdsFloats()) continue;
        StepItem item{path, "weight", path.substr(owner->first.size() + 1), owner->second};
        item.dtype = stored.typeName;
        item.shape = stored.shape;
        item.origin.resize(item.shape.size());
        item.axes.resize(item.shape.size());
        weights_[add(std::move(item))] = std::move(stored);
    }
}

int64_t StepCapture::indexOf(const std::string& path) const {
    const auto found = indices_.find(path);
    if (found != indices_.end() && !items_.items[found->second].dtype.empty()) return found->second;
    throw InputError(path, fmt::format("the engine computed no tensor of that name in this step. A layer is called {}. "
                                       "With --python, transformers runs every module",
                                       model_->pathOf(model_->info.layers.back().name)));
}

FloatArray StepCapture::attentionWeights(int64_t index) const {
    const StepItem& made = items_.items[index];
    const std::string module = items_.items[made.parent.value()].path;
    const Shape& ofQueries = item(module + "/queries").shape;
    const Shape& ofKeys = item(module + "/keys").shape;
    const std::span<const float> queries = *values_.at(indexOf(module + "/queries"));
    const std::span<const float> keys = *values_.at(indexOf(module + "/keys"));
    const auto& [mask, scale] = weighings_.at(index);
    const int64_t width = ofQueries[3];
    const int64_t count = made.shape[2];
    FloatArray weights{made.shape, std::vector<float>(Dims(made.shape).product())};
    for (int64_t line = 0; line < made.shape[0] * made.shape[1] * count; ++line) {
        const int64_t head = line / count;  // counted over all rows
        const int64_t query = mask.queries - count + (line % count);
        const int64_t kvHead = head / (ofQueries[1] / ofKeys[1]);
        weighKeys(queries.subspan(((head * mask.queries) + query) * width, width),
                  keys.subspan(kvHead * mask.keys * width), runsOf(mask, head / ofQueries[1], query), scale,
                  std::span(weights.values).subspan(line * mask.keys, mask.keys));
    }
    return weights;
}

std::optional<HeldTensor> StepCapture::values(const std::string& path) {
    const int64_t index = indexOf(path);
    const StepItem& found = items_.items[index];
    if (const auto weight = weights_.find(index); weight != weights_.end()) {
        model_->requireUnchangedWeights();
        weight->second = weight->second.packed();
        const Bytes bytes = weight->second.bytes();
        return HeldTensor(found.shape, weight->second.dtype.value(), bytes.view, bytes.owner);
    }
    if (weighings_.contains(index) && !values_.contains(index)) {
        const std::string module = path.substr(0, path.rfind('/'));
        if (!values_.contains(indexOf(module + "/queries")) || !values_.contains(indexOf(module + "/keys"))) return {};
        values_[index] = std::make_shared<std::vector<float>>(attentionWeights(index).values);
    }
    if (!values_.contains(index)) return {};
    const auto& floats = values_.at(index);
    return HeldTensor(found.shape, DType::Float32, reinterpret_cast<const char*>(floats->data()), floats);
}

}  // namespace genscope
