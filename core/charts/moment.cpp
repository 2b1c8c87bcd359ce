#include "core/charts/moment.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/trace/describe.h"

namespace genscope {

std::optional<int64_t> Moment::nearestLayer(bool recurrent) const {
    const auto& layers = model().layers;
    std::optional<int64_t> nearest;
    for (int64_t index = 0; index < std::ssize(layers); ++index) {
        const bool suits = !layers[index].mask.empty() && (layers[index].mask == kRecurrent) == recurrent;
        if (suits && (!nearest || std::abs(index - layer) < std::abs(*nearest - layer))) nearest = index;
    }
    return nearest;
}

std::vector<std::shared_ptr<const StepRecord>> Moment::history() const {
    std::vector<std::shared_ptr<const StepRecord>> records;
    for (int64_t number = std::max<int64_t>(step() - kHistorySteps + 1, 0); number < step(); ++number) {
        const auto earlier = trace->recordIfKept(number);
        const bool related = earlier && earlier->model == record->model && earlier->cache == record->cache;
        if (related && !earlier->failed && row < earlier->rows) records.push_back(earlier);
    }
    records.push_back(record);
    return records;
}

Runs Moment::padding() const {
    Runs slots;
    int64_t known = record->past + record->fed;
    for (int64_t number = step(); number >= trace->steps().first() && known > 0; --number) {
        const StepOutline& outline = trace->steps()[number];
        const bool related = outline.model == record->model && outline.cache == record->cache && row < outline.rows;
        if (!related || outline.past >= known || (outline.failed && number != step())) continue;
        for (int64_t slot = std::min(known, outline.past + outline.fed) - 1; slot >= outline.past; --slot) {
            if (outline.originAt(row, slot - outline.past) != Origin::Padding) continue;
            if (slots.empty() || slots.back().begin != slot + 1) slots.push_back({slot + 1, slot + 1});
            --slots.back().begin;
        }
        known = outline.past;
    }
    std::ranges::reverse(slots);
    return slots;
}

std::string Moment::tokenText(int64_t id, int64_t modelId) const {
    if (id == kNoToken) return "?";
    try {
        if (const auto piece = trace->piece(modelId, id); piece && !piece->empty())
            return printable(piece->substr(0, 200));
    } catch (const InputError&) {
        return "?";
    }
    return fmt::format("#{}", id);
}

std::string Moment::describeFedAt(const StepOutline& outline, int64_t index) const {
    if (row >= outline.rows || !Range{0, outline.fed}.contains(index)) return "nothing";
    const Origin origin = outline.originAt(row, index);
    const int64_t id = outline.idAt(row, index);
    if (origin == Origin::Padding) return "padding";
    if (id == kNoToken) return origin == Origin::Embedding ? "an embedding row" : "a token";
    return fmt::format("\"{}\" ({})", tokenText(id, outline.model), nameOf(origin));
}

std::vector<const Finding*> Moment::findingsFor(RuleView view) const {
    std::vector<const Finding*> found;
    for (const Finding& finding : verdict->findings) {
        const Rule* rule = findRule(finding.rule);
        if (rule != nullptr && rule->view == view && covers(finding, step())) found.push_back(&finding);
    }
    std::ranges::stable_partition(found, [this](const Finding* finding) { return finding->rule == pickedRule; });
    return found;
}

std::vector<const Mark*> Moment::marksFor(RuleView view) const {
    std::vector<const Finding*> findings = findingsFor(view);
    for (const Finding& finding : verdict->findings) {
        if (finding.rule == pickedRule && covers(finding, step())) findings.insert(findings.begin(), &finding);
    }
    std::vector<const Mark*> marks;
    for (const Finding* finding : findings) {
        for (const Mark& mark : finding->marks) {
            if (mark.step == step() && (mark.row == row || !mark.slot)) marks.push_back(&mark);
        }
    }
    return marks;
}

}  // namespace genscope
