#include "core/engine/generate/tensor_edits.h"

#include <fmt/format.h>

#include "core/engine/device/ops.h"

namespace genscope {
namespace {

/// Gives the new value at a row, a position and a column.
using Change = std::function<float(float value, int64_t row, int64_t position, int64_t column)>;

bool isKind(const Edit& edit, std::string_view name) {
    return edit.kind().name == name;
}

const ModuleInfo& attentionOf(const Edit& edit, const ModelInfo& model) {
    const auto& blocks = model.layers[edit.index("layer", std::ssize(model.layers))].blocks;
    const auto found = std::ranges::find(blocks, "attention", &ModuleInfo::kind);
    if (found == blocks.end()) edit.refuse("that layer has no attention");
    return *found;
}

Change silencingRow(const Edit& edit, const StepPlan& plan) {
    std::vector<int64_t> places;
    for (int64_t place = 0; place < std::ssize(plan.items); ++place) {
        if (plan.items[place].origin == Origin::Embedding) places.push_back(place);
    }
    return [silenced = places[edit.index("index", std::ssize(places))], fed = plan.fed](float value, int64_t row,
                                                                                        int64_t position, int64_t) {
        return (row * fed) + position == silenced ? 0 : value;
    };
}

/// `whole` is [rows, positions, columns].
Change changeOf(const Edit& edit, const Shape& whole, const StepPlan& plan, const ModelInfo& model) {
    const FloatArray& given = edit.values();
    if (isKind(edit, "silence-row")) return silencingRow(edit, plan);
    if (isKind(edit, "silence-head")) {
        const auto& sizes = attentionOf(edit, model).sizes;
        return [head = edit.index("head", sizes.at("heads")), width = sizes.at("head_dim")](
                   float value, int64_t, int64_t, int64_t column) { return column / width == head ? 0 : value; };
    }
    if (isKind(edit, "steer")) {
        if (std::ssize(given.values) != whole[2])
            edit.refuse(
                fmt::format("the vector has {} values, but that output is {} wide", given.values.size(), whole[2]));
        return [&given, scale = static_cast<float>(edit.factor("scale"))](
                   float value, int64_t, int64_t, int64_t column) { return value + (scale * given.values[column]); };
    }
    if (!isKind(edit, "patch")) return [](float, int64_t, int64_t, int64_t) { return 0.0F; };
    if (given.shape.size() != 3 || given.shape[0] != whole[0] || given.shape[2] != whole[2])
        edit.refuse(
            fmt::format("the patch is {}, but that output is {}", formatShape(given.shape), formatShape(whole)));
    return [&given, lead = given.shape[1] - whole[1]](float value, int64_t row, int64_t position, int64_t column) {
        return position + lead < 0
                   ? value
                   : given.values[(((row * given.shape[1]) + position + lead) * given.shape[2]) + column];
    };
}

}  // namespace

bool TensorEdits::isFor(const Edit& edit, const Shown& shown) const {
    if (isKind(edit, "silence-row")) return shown.name == "inputs_embeds";
    if (isKind(edit, "silence-head"))
        return shown.name == kHeadOutputs && shown.module == attentionOf(edit, model_.info).name;
    return shown.name.empty() && model_.pathOf(shown.module) == edit.word("part");
}

void TensorEdits::make(const Edit& edit, const Shown& shown) const {
    const Tensor& tensor = shown.tensor;
    if (shown.isCopy || tensor.rank() != 3)
        edit.refuse("that part's output cannot be changed. Name the projection before it");
    Shape whole = tensor.shape().toShape();
    whole[2] = std::max(whole[2], shown.piece.whole);
    const Change change = changeOf(edit, whole, plan_, model_.info);
    std::vector<float> values = ops::readFloats(tensor);
    for (int64_t at = 0; at < std::ssize(values); ++at) {
        const int64_t line = at / tensor.size(2);
        values[at] = change(values[at], line / whole[1], line % whole[1], shown.piece.first + (at % tensor.size(2)));
    }
    ops::write(values, tensor);
}

bool TensorEdits::apply(const Shown& shown) try {
    bool hasChanged = false;
    for (size_t index = 0; index < wasMade_.size() && !refusal_; ++index) {
        if (!isFor(plan_.tensorEdits[index], shown)) continue;
        make(plan_.tensorEdits[index], shown);
        wasMade_[index] = hasChanged = true;
    }
    return hasChanged;
} catch (const InputError&) {
    refusal_ = std::current_exception();
    return false;
}

void TensorEdits::requireAllMade() const {
    if (refusal_) std::rethrow_exception(refusal_);
    for (size_t index = 0; index < wasMade_.size(); ++index) {
        const Edit& edit = plan_.tensorEdits[index];
        if (wasMade_[index]) continue;
        edit.refuse(isKind(edit, "silence-row")    ? "this step feeds no embedding rows"
                    : isKind(edit, "silence-head") ? "that layer has no attention"
                                                   : "the step ran no module of that name. A layer is called " +
                                                         model_.pathOf(model_.info.layers.back().name));
    }
}

}  // namespace genscope
