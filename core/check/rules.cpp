#include <algorithm>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope {

// Each is whole in a file of its own: under rules/, or in ranks.cpp and reference_gaps.cpp.
namespace rules {
using Definition = Rule();
Definition conversion, rankAgreement, attachmentDelivery, inputContinuity, positionCount, dtypeMismatch, deviceMismatch,
    cacheShape, cacheOverflow, frozenShape, cacheGrowth, slotOwnership, maskShape, maskPadding, promptForm,
    crossAttention, positionContinuity, positionEncoding, maskCausality, stateContinuity, layerShape, inputMutated,
    randomness, generationSettings, stopCondition, nonFinite, referenceMismatch, stepFailed, headWeights,
    embeddingScale, weightLoading, promptText, tokenChoice, witnessMismatch, replyText;
}  // namespace rules

const std::vector<Rule>& allRules() {
    using namespace rules;
    static const std::vector<Rule> list{
        conversion(),      rankAgreement(),     attachmentDelivery(), inputContinuity(),  positionCount(),
        dtypeMismatch(),   deviceMismatch(),    cacheShape(),         cacheOverflow(),    frozenShape(),
        cacheGrowth(),     slotOwnership(),     maskShape(),          maskPadding(),      promptText(),
        promptForm(),      crossAttention(),    positionContinuity(), positionEncoding(), maskCausality(),
        stateContinuity(), layerShape(),        inputMutated(),       randomness(),       generationSettings(),
        tokenChoice(),     stopCondition(),     nonFinite(),          headWeights(),      weightLoading(),
        witnessMismatch(), referenceMismatch(), stepFailed(),         embeddingScale(),   replyText()};
    return list;
}

namespace {

/// The calling line, after those that are nearer to the fault.
std::vector<SourcePlace> placesOf(const StepRecord& step, const Observation& observation) {
    std::vector<SourcePlace> places = observation.isWhereThrown && step.error ? step.error->places : observation.places;
    const SourceLine caller = sourceLineOf(step.source);
    const auto isCaller = [&](const SourcePlace& each) {
        return each.file == caller.file && each.line == caller.number;
    };
    if (caller.number > 0 && std::ranges::none_of(places, isCaller))
        places.push_back({caller.file, caller.number, step.sourceFunction});
    return places;
}

}  // namespace

std::string TokenQuoter::piece(int64_t id) {
    hasQuoted_ = true;
    return pieceOf_ ? pieceOf_(id).value_or("") : "";
}

std::string TokenQuoter::quote(int64_t id) {
    constexpr size_t kMostBytes = 40;
    const std::string text = printable(piece(id).substr(0, kMostBytes));
    return "token " + std::to_string(id) + (text.empty() ? "" : " (\"" + text + "\")");
}

Observation withCause(Cause why, Observation observation) {
    observation.cause = std::move(why.cause);
    observation.fix = std::move(why.fix);
    return observation;
}

std::string describeSlots(const Runs& slots) {
    return (countIn(slots) == 1 ? "slot " : "slots ") + formatRuns(slots);
}

Finding findingOf(const char* rule, Observation observation, const StepRecord& step, const ModelInfo& model) {
    const auto layer = observation.layer;
    const SequenceRecord& first = step.sequenceAt(std::min(observation.row, step.rows - 1), 0);
    return {.rule = rule,
            .severity = observation.isWarning || observation.isSuspicion ? kWarning : kError,
            .step = observation.since.value_or(step.step),
            .lastStep = step.step,
            .layer = layer,
            .row = observation.row,
            .part = !observation.part.empty()                                      ? observation.part
                    : layer && Range{0, std::ssize(model.layers)}.contains(*layer) ? model.layers[*layer].name
                                                                                   : "",
            .facts = std::move(observation.facts),
            .cause = std::move(observation.cause),
            .fix = std::move(observation.fix),
            .places = placesOf(step, observation),
            .source = step.source,
            .marks = std::move(observation.marks),
            .request = observation.request ? observation.request : first.request,
            .cache = step.pool ? std::nullopt : step.cache,
            .isSuspicion = observation.isSuspicion};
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
