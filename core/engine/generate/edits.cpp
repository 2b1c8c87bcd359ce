#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/engine/device/ops.h"
#include "core/engine/generate/tampering.h"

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

void shiftPosition(const Edit& edit, PendingStep& pending) {
    const int64_t by = edit.number("by");
    changePosition(edit, pending.plan, [&](int64_t& position) { position += by; });
}

void repeatPosition(const Edit& edit, PendingStep& pending) {
    changePosition(edit, pending.plan, [&](int64_t& position) {
        if (position == 0) edit.refuse("the first position has no previous position to repeat");
        --position;
    });
}

template <Runs (*combine)(std::span<const Range>, std::span<const Range>)>
void changeKey(const Edit& edit, PendingStep& pending) {
    const int64_t slot = edit.number("slot");
    bool found = false;
    for (MaskRecord& mask : pending.plan.masks) {
        const int64_t key = slot - mask.firstKey;
        if (mask.kind == kRecurrent || !Range{0, mask.keys}.contains(key)) continue;
        Runs& runs = mask.runs[edit.index("row", mask.rows) * mask.queries + edit.index("index", mask.queries)];
        runs = combine(runs, Runs{{key, key + 1}});
        found = true;
    }
    if (!found) edit.refuse(fmt::format("no attention mask of this step has a key at slot {}", slot));
}

int64_t layerOf(const Edit& edit, const PendingStep& pending) {
    return edit.index("layer", std::ssize(pending.model.info.layers));
}

Tensor rowOf(const Tensor& tensor, const Edit& edit) {
    const int64_t row = edit.index("row", tensor.size(0));
    return tensor.narrow(0, {row, row + 1});
}

void zeroState(const Edit& edit, PendingStep& pending) {
    const auto states = pending.cache.statesOf(layerOf(edit, pending));
    if (states.empty() || pending.cache.length() == 0) edit.refuse("that layer holds no recurrent state yet");
    for (const RecurrentState& state : states) {
        const int64_t head = edit.index("head", state.ssm.size(1));
        ops::zero(pending.cache.writableState(rowOf(state.ssm, edit).narrow(1, {head, head + 1})));
    }
}

void zeroSlot(const Edit& edit, PendingStep& pending) {
    const auto slots = pending.cache.slotsOf(layerOf(edit, pending), edit.number("slot"));
    if (slots.empty()) edit.refuse("that layer's cache holds no key at that slot");
    for (const KeysAndValues& slot : slots) {
        ops::zero(pending.cache.writableSlots(rowOf(slot.keys, edit)));
        ops::zero(pending.cache.writableSlots(rowOf(slot.values, edit)));
    }
}

void leaveInput(const Edit& edit, PendingStep& pending) {
    std::vector<std::string> paths{"input_ids", "inputs_embeds", "position_ids"};
    for (const MaskRecord& mask : pending.plan.masks) paths.push_back(maskPath(mask.kind));
    if (std::ranges::count(paths, edit.word("input")) == 0)
        edit.refuse(fmt::format("the inputs are {}", fmt::join(paths, ", ")));
    pending.plan.misplaced[edit.word("input")] = Device::parse(edit.word("device"));
}

void choose(const Edit& edit, PendingStep& pending) {
    pending.plan.forcedTokens[edit.index("row", pending.plan.rows)] =
        edit.index("token", pending.model.info.vocabulary);
}

}  // namespace

void applyEdit(const Edit& edit, PendingStep& pending) {
    static const std::map<std::string_view, void (*)(const Edit&, PendingStep&)> edits{
        {"shift-position", shiftPosition}, {"repeat-position", repeatPosition},
        {"hide-key", changeKey<subtract>}, {"reveal-key", changeKey<unite>},
        {"zero-state", zeroState},         {"zero-slot", zeroSlot},
        {"leave-input", leaveInput},       {"choose", choose},
    };
    if (const auto found = edits.find(edit.kind().name); found != edits.end()) return found->second(edit, pending);
    pending.plan.tensorEdits.push_back(edit);
}

}  // namespace genscope
