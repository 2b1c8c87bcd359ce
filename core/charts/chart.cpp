#include "core/charts/chart.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

namespace genscope {
namespace {

void prefix(Chart& chart, const std::string& name) {
    chart.note.insert(0, name);
    if (!chart.problem.empty()) chart.problem.insert(0, name);
}

}  // namespace

InkMeaning meaningOf(Ink ink) {
    switch (ink) {
        case Ink::Prompt: return {"prompt", "a token from the input"};
        case Ink::Embedding: return {"embedding", "an embedding row, fed in place of a token"};
        case Ink::Generated: return {"generated", "a token that an earlier step chose"};
        case Ink::Padding: return {"padding", "padding in a short row of a batch; no real token may attend to it"};
        case Ink::Held: return {"cached", "already in the cache before the step"};
        case Ink::Unwritten: return {"unwritten", "an empty slot of a static cache"};
        case Ink::Visible: return {"seen", "the query attends to this key"};
        case Ink::Hidden: return {"hidden", "the mask hides this key from the query"};
        case Ink::Attention: return {"attention", "weights of a layer with attention"};
        case Ink::Recurrent: return {"Mamba", "weights of a recurrent (state-space) layer"};
        case Ink::Dense: return {"MLP, tables", "weights of a feed-forward layer, the embedding or the head"};
        case Ink::Cache: return {"cache", "keys and values, or a recurrent state"};
        case Ink::Input: return {"inputs", "tensors that the layer was given at this step"};
        case Ink::Transfer: return {"transfer", "a copy from one device to another at this step"};
        case Ink::Norm: return {"norm", "the norm of the head's state after the step"};
        case Ink::Change: return {"change", "the norm of what the step added to the head's state"};
        case Ink::Wrong: return {"wrong", "a rule fired here, or the step failed"};
        case Ink::Expected: return {"expected", "what the rule expected to find"};
        case Ink::Request: return {"held", "by one request, and marked with its colour and number"};
        case Ink::Shared: return {"shared", "a prefix block that several requests share"};
        case Ink::Copied: return {"copied", "filled from the block at the arrow's tail, before the step"};
        case Ink::Rounding: return {"within rounding", "the two runs agree on what this part adds"};
        case Ink::Error: return {"over the limit", "this part, or one before it, adds an error"};
        case Ink::Limit: return {"limit", "the most that rounding explains there"};
        case Ink::NotANumber: return {"NaN", "the value is not a number"};
        case Ink::Free: return {"free", "no request holds it, though it may still hold data from the last one"};
    }
    return {"", ""};
}

Ink inkOf(const LayerInfo& layer) {
    if (layer.mask.empty()) return Ink::Dense;
    return layer.mask == kRecurrent ? Ink::Recurrent : Ink::Attention;
}

Ink inkOf(Origin origin) {
    switch (origin) {
        case Origin::Embedding: return Ink::Embedding;
        case Origin::Generated: return Ink::Generated;
        case Origin::Padding:
        case Origin::Filler: return Ink::Padding;
        default: return Ink::Prompt;
    }
}

void Chart::makeLines(Range lines, int64_t pixels) {
    const int64_t stride = std::max<int64_t>(lines.size() / (4 * pixels), 1);
    if (!patchesIn || (linesMade.contains(lines) && strideMade <= stride)) return;
    patches = patchesIn(lines, stride);
    linesMade = lines;
    strideMade = stride;
}

std::vector<Ink> Chart::legend() const {
    std::array<bool, kInkCount> used{};
    for (const Patch& patch : patches) used[static_cast<size_t>(patch.ink)] = true;
    for (const Series& line : series) used[static_cast<size_t>(line.ink)] = true;
    used[static_cast<size_t>(Ink::Transfer)] = !arrows.empty() && !used[static_cast<size_t>(Ink::Copied)];
    std::vector<Ink> inks;
    for (size_t ink = 0; ink < kInkCount; ++ink) {
        if (used[ink]) inks.push_back(static_cast<Ink>(ink));
    }
    return inks;
}

std::optional<Ink> Chart::inkAt(int64_t column, int64_t line) const {
    for (auto patch = patches.rbegin(); patch != patches.rend(); ++patch) {
        if (patch->ink != Ink::Expected && patch->x.contains(column) && patch->y.contains(line)) return patch->ink;
    }
    return std::nullopt;
}

void nameRow(Chart& chart, int64_t row, int64_t rows) {
    if (rows > 1) prefix(chart, fmt::format("Row {} · ", row));
}

void nameRow(Chart& chart, const Moment& moment) {
    moment.request ? prefix(chart, fmt::format("Request {} · ", *moment.request))
                   : nameRow(chart, moment.row, moment.record->rows);
}

std::string expectedBesideSeen(const std::vector<const Finding*>& findings, int64_t step) {
    for (const Finding* finding : findings) {
        for (const Mark& mark : finding->marks) {
            if (mark.step != step || mark.expected.empty()) continue;
            return fmt::format("{}: expected {}, got {}", finding->rule, mark.expected, mark.seen);
        }
    }
    if (findings.empty()) return "";
    const bool hasMarks = std::ranges::count(findings.front()->marks, step, &Mark::step) > 0;
    return findings.front()->rule + (hasMarks ? ": the dashed outline is what was expected" : " fired at this step");
}

}  // namespace genscope
