#include "ui/state/input_sheet.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

namespace genscope::ui {
namespace {

std::vector<InputLine> linesOf(const StepRecord& step) {
    constexpr size_t kMostListed = 500;
    std::vector<Runs> takers(step.inputs.size());
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            for (const int64_t index : shard.inputs)
                takers[index] = unite(takers[index], Runs{{layer.layer, layer.layer + 1}});
        }
    }
    std::vector<InputLine> lines;
    for (size_t index = 0; index < step.inputs.size() && lines.size() < kMostListed; ++index) {
        const auto twin = std::ranges::find_if(lines, [&](const InputLine& line) {
            return line.input == step.inputs[index] && !line.layers.empty() && !takers[index].empty();
        });
        if (twin == lines.end()) {
            lines.push_back({index, step.inputs[index], takers[index]});
        } else {
            twin->layers = unite(twin->layers, takers[index]);
        }
    }
    return lines;
}

std::string changeOf(const InputRecord& input, const InputRecord& old) {
    std::vector<std::string> were;
    if (old.shape != input.shape) were.push_back(formatShape(old.shape));
    if (old.dtype != input.dtype) were.push_back(old.dtype);
    if (old.device != input.device) were.push_back("on " + old.device);
    if (!were.empty()) return fmt::format("was {}", fmt::join(were, ", "));
    return !old.before || !input.before ? "" : old.before == input.before ? "same values" : "other values";
}

}  // namespace

std::vector<InputLine> inputSheet(const StepRecord& step, const StepRecord* before) {
    std::vector<InputLine> lines = linesOf(step);
    std::vector<InputLine> earlier = before != nullptr ? linesOf(*before) : std::vector<InputLine>();
    for (InputLine& line : lines) line.change = before != nullptr ? "new" : "";
    // A name alone does not tell two inputs apart, so the closest likenesses are paired first.
    std::set<const InputLine*> paired;
    for (const int closeness : {2, 1, 0}) {
        for (InputLine& line : lines) {
            const auto old = std::ranges::find_if(earlier, [&](const InputLine& other) {
                return other.input.path == line.input.path && (closeness < 1 || other.layers == line.layers) &&
                       (closeness < 2 || other.input.device == line.input.device);
            });
            if (old == earlier.end() || !paired.insert(&line).second) continue;
            line.change = changeOf(line.input, old->input);
            earlier.erase(old);
        }
    }
    for (InputLine& line : lines) line.change = wasChanged(line.input) ? "changed by this step" : line.change;
    // A step that failed did not get to all its layers.
    for (const InputLine& gone : step.failed ? std::vector<InputLine>() : earlier)
        lines.push_back({std::nullopt, {gone.input.path}, gone.layers, "no longer given"});
    return lines;
}

}  // namespace genscope::ui
