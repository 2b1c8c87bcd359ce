#include "ui/state/call_stack.h"

namespace genscope::ui {
namespace {

/// The outermost module has no item of its own, so its frame has this path.
constexpr std::string_view kModelsFrame = "frame of the model";

void addFrame(const std::vector<StepItem>& all, int64_t frame, const StepItem* callee, StepItems& stack) {
    std::map<int64_t, int64_t> moved{{frame, std::ssize(stack.items)}};
    StepItem& own = stack.items.emplace_back(all[frame]);
    own.parent.reset();
    if (callee != nullptr && callee->place && own.place && callee->place->function == own.place->function)
        own.place = callee->place;
    for (int64_t at = frame + 1; at < std::ssize(all) && moved.contains(all[at].parent.value_or(-1)); ++at) {
        moved[at] = std::ssize(stack.items);
        stack.items.emplace_back(all[at]).parent = moved[all[at].parent.value_or(-1)];
    }
}

}  // namespace

std::shared_ptr<const StepItems> stackAround(const StepItems& inside, const std::string& part) {
    const auto& all = inside.items;
    const auto stack = std::make_shared<StepItems>();
    const auto addFramesOf = [&](std::optional<int64_t> module, bool isModels, const StepItem* callee) {
        for (int64_t at = 0; at < std::ssize(all); ++at) {
            if (all[at].parent == module && all[at].kind == "frame" && (all[at].path == kModelsFrame) == isModels)
                addFrame(all, at, callee, *stack);
        }
    };
    if (const auto found = std::ranges::find(all, part, &StepItem::path); found != all.end()) {
        const StepItem* callee = &*found;
        for (; callee->parent; callee = &all[*callee->parent]) addFramesOf(callee->parent, false, callee);
        addFramesOf(std::nullopt, true, callee);
    }
    addFramesOf(std::nullopt, false, nullptr);
    return stack;
}

std::shared_ptr<const StepItems> recordedStack(const Moment& moment) {
    const auto stack = std::make_shared<StepItems>();
    for (const SourcePlace& place :
         moment.record&& moment.record->error ? moment.record->error->places : std::vector<SourcePlace>())
        stack->items.push_back({.path = "frame " + std::to_string(stack->items.size()),
                                .kind = "frame",
                                .label = place.function,
                                .place = place});
    return stack;
}

}  // namespace genscope::ui
