#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/generate/tampering.h"

namespace genscope {
namespace {

/// Calls `change(position)` on each axis for the fed position that the edit names.
template <typename Change>
void changePosition(const Edit& edit, StepPlan& plan, Change change) {
    const Shape& shape = plan.positions.shape;
    const int64_t rows = shape[shape.size() - 2];
    const int64_t place = edit.index("row", rows) * shape.back() + edit.index("index", shape.back());
    for (int64_t at = place; at < std::ssize(plan.positions.values); at += rows * shape.back()) {
        change(plan.positions.values[at]);
    }
}

void shiftPosition(const Edit& edit, Scene& scene) {
    const int64_t by = edit.number("by");
    changePosition(edit, scene.plan, [&](int64_t& position) { position += by; });
}

void repeatPosition(const Edit& edit, Scene& scene) {
    changePosition(edit, scene.plan, [&](int64_t& position) {
        if (position == 0) edit.refuse("no position comes before the first");
        --position;
    });
}

template <Runs (*combine)(std::span<const Range>, std::span<const Range>)>
void changeKey(const Edit& edit, Scene& scene) {
    const int64_t slot = edit.number("slot");
    bool found = false;
    for (MaskRecord& mask : scene.plan.masks) {
        const int64_t key = slot - mask.firstKey;
        if (mask.kind == kRecurrent || !Range{0, mask.keys}.contains(key)) continue;
        Runs& runs = mask.runs[edit.index("row", mask.rows) * mask.queries + edit.index("index", mask.queries)];
        runs = combine(runs, Runs{{key, key + 1}});
        found = true;
    }
    if (!found) edit.refuse(fmt::format("no attention mask of this step has a key at slot {}", slot));
}

int64_t layerOf(const Edit& edit, const Scene& scene) {
    return edit.index("layer", std::ssize(scene.model.info.layers));
}

Tensor rowOf(const Tensor& tensor, const Edit& edit) {
    const int64_t row = edit.index("row", tensor.size(0));
    return tensor.narrow(0, {row, row + 1});
}

void zeroState(const Edit& edit, Scene& scene) {
    const auto states = scene.cache.statesOf(layerOf(edit, scene));
    if (states.empty() || scene.cache.length() == 0) edit.refuse("that layer holds no recurrent state yet");
    for (const RecurrentState& state : states) {
        const int64_t head = edit.index("head", state.ssm.size(1));
        scene.cache.erase(rowOf(state.ssm, edit).narrow(1, {head, head + 1}));
    }
}

void zeroSlot(const Edit& edit, Scene& scene) {
    const auto slots = scene.cache.slotsOf(layerOf(edit, scene), edit.number("slot"));
    if (slots.empty()) edit.refuse("that layer's cache holds no key at that slot");
    for (const KeysAndValues& slot : slots) {
        scene.cache.erase(rowOf(slot.keys, edit));
        scene.cache.erase(rowOf(slot.values, edit));
    }
}

void leaveInput(const Edit& edit, Scene& scene) {
    std::vector<std::string> paths{"input_ids", "inputs_embeds", "position_ids"};
    for (const MaskRecord& mask : scene.plan.masks) paths.push_back(maskPath(mask.kind));
    if (std::ranges::count(paths, edit.word("input")) == 0)
        edit.refuse(fmt::format("the inputs are {}", fmt::join(paths, ", ")));
    scene.plan.misplaced[edit.word("input")] = Device::parse(edit.word("device"));
}

void choose(const Edit& edit, Scene& scene) {
    scene.plan.forcedTokens[edit.index("row", scene.plan.rows)] = edit.index("token", scene.model.info.vocabulary);
}

}  // namespace

const std::vector<Edit::Kind>& Edit::kinds() {
    constexpr Parameter kRow{"row", "The row of the batch", "0"};
    constexpr Parameter kIndex{"index", "Which of the positions that the step feeds; -1 is the last", "-1"};
    constexpr Parameter kSlot{"slot", "The cache slot of the key", ""};
    constexpr Parameter kLayer{"layer", "The layer's number", ""};
    static const std::vector<Kind> all{
        {"shift-position", "Add to one position", {{"by", "How much to add", "1"}, kIndex, kRow}, shiftPosition},
        {"repeat-position", "Give one position the number of the one before it", {kIndex, kRow}, repeatPosition},
        {"hide-key", "Hide a key from one query", {kSlot, kIndex, kRow}, changeKey<subtract>},
        {"reveal-key", "Let one query see a key", {kSlot, kIndex, kRow}, changeKey<unite>},
        {"zero-state",
         "Zero one head's recurrent state",
         {kLayer, {"head", "The head's number", "0"}, kRow},
         zeroState},
        {"zero-slot", "Zero one slot of a layer's keys and values", {kLayer, kSlot, kRow}, zeroSlot},
        {"leave-input",
         "Leave an input on another device",
         {{"input", "Its path, as the step's inputs list it", ""}, {"device", "Where it stays", "cpu:1"}},
         leaveInput},
        {"choose", "Choose this token, whatever the logits", {{"token", "Its id", ""}, kRow}, choose},
    };
    return all;
}

Edit::Edit(std::string text) : text_(std::move(text)) {
    const std::vector<std::string> words = splitList(text_);
    std::vector<const char*> names;
    for (const Kind& kind : kinds()) {
        if (!words.empty() && words[0] == kind.name) kind_ = &kind;
        names.push_back(kind.name);
    }
    if (kind_ == nullptr) refuse(fmt::format("no such edit; there are {}", fmt::join(names, ", ")));
    names.clear();
    for (const Parameter& parameter : kind_->parameters) {
        values_[parameter.name] = parameter.usual;
        names.push_back(parameter.name);
    }
    for (const std::string& given : std::span(words).subspan(1)) {
        const size_t equals = given.find('=');
        const auto value = values_.find(given.substr(0, equals));
        if (equals == std::string::npos || value == values_.end()) {
            refuse(fmt::format("expected NAME=VALUE, where the names are {}", fmt::join(names, ", ")));
        }
        value->second = given.substr(equals + 1);
    }
    for (const auto& [name, value] : values_) {
        if (value.empty()) refuse(fmt::format("it needs {}=VALUE", name));
    }
}

int64_t Edit::number(const std::string& name) const {
    constexpr int64_t kMost = int64_t{1} << 31;
    const auto value = parseInteger(word(name));
    if (!value || !Range{-kMost, kMost}.contains(*value)) refuse(name + " is not a whole number of a usable size");
    return *value;
}

int64_t Edit::index(const std::string& name, int64_t count) const {
    const int64_t value = number(name);
    if (!Range{-count, count}.contains(value)) refuse(fmt::format("{} is out of range: there are {}", name, count));
    return value < 0 ? value + count : value;
}

}  // namespace genscope
