#include <algorithm>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope {

// Each is whole in a file of its own: under rules/, or in ranks.cpp and reference_gaps.cpp.
namespace rules {
using Definition = Rule();
Definition rankAgreement, attachmentDelivery, inputContinuity, positionCount, dtypeMismatch, deviceMismatch, cacheShape,
    cacheOverflow, frozenShape, cacheGrowth, slotOwnership, maskShape, maskPadding, promptForm, crossAttention,
    positionContinuity, positionEncoding, maskCausality, stateContinuity, layerShape, inputMutated, randomness,
    generationSettings, stopCondition, nonFinite, referenceMismatch, stepFailed, headWeights, embeddingScale;
}  // namespace rules

const std::vector<Rule>& allRules() {
    using namespace rules;
    static const std::vector<Rule> list{
        rankAgreement(),      attachmentDelivery(), inputContinuity(),    positionCount(),   dtypeMismatch(),
        deviceMismatch(),     cacheShape(),         cacheOverflow(),      frozenShape(),     cacheGrowth(),
        slotOwnership(),      maskShape(),          maskPadding(),        promptForm(),      crossAttention(),
        positionContinuity(), positionEncoding(),   maskCausality(),      stateContinuity(), layerShape(),
        inputMutated(),       randomness(),         generationSettings(), stopCondition(),   nonFinite(),
        referenceMismatch(),  stepFailed(),         headWeights(),        embeddingScale()};
    return list;
}

std::string TokenQuoter::piece(int64_t id) {
    hasQuoted_ = true;
    return pieceOf_ ? pieceOf_(id).value_or("") : "";
}

std::string TokenQuoter::quote(int64_t id) {
    constexpr size_t kMostBytes = 40;
    const std::string text = printable(piece(id).substr(0, kMostBytes));
    return "token " + std::to_string(id) + (text.empty() ? "" : " (\"" + text + "\")");
}

Outcome graver(Outcome first, Outcome second) {
    const auto weightOf = [](const Outcome& outcome) {
        return !outcome ? 0 : outcome->isUnchecked ? 1 : outcome->isWarning ? 2 : outcome->isSuspicion ? 3 : 4;
    };
    return weightOf(second) > weightOf(first) ? std::move(second) : std::move(first);
}

bool explains(const Finding& cause, const Finding& effect) {
    const Rule* rule = findRule(effect.rule);
    if (rule == nullptr || cause.step > effect.step || cause.rule == effect.rule) return false;
    // Wrong numbers stay in the cache, but a step fails for its own reasons.
    const bool sharesCache = !cause.request || !effect.request || cause.request == effect.request ||
                             (cause.cache && cause.cache == effect.cache);
    const bool reaches = effect.rule == "reference-mismatch"
                             ? sharesCache || cause.lastStep >= effect.step
                             : cause.lastStep + (effect.rule == "step-failed" ? 0 : 1) >= effect.step;
    return reaches && std::ranges::any_of(rule->causes,
                                          [&](const std::string& name) { return name == cause.rule || name == "*"; });
}

const Rule* findRule(std::string_view name) {
    const auto found = std::ranges::find_if(allRules(), [&](const Rule& rule) { return rule.name == name; });
    return found == allRules().end() ? nullptr : &*found;
}

}  // namespace genscope
