#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/check/rule.h"

namespace genscope::rules {
namespace {

Outcome replaced(const Request& request) {
    for (const char* name : setting::kFixed) {
        const auto given = numberIn(request.given, name);
        const auto used = numberIn(request.settings, name);
        if (!given || !used || given == used) continue;
        return Observation{
            .facts = fmt::format("Request {} was given {}={}, but runs with {}.", request.id, name,
                                 request.given.at(name), request.settings.at(name)),
            .cause = "The model's own generation_config replaces any setting that equals the library's default.",
            .fix = "Pass the setting to generate as a keyword argument."};
    }
    const auto length = numberIn(request.given, setting::kMaxLength);
    const auto used = numberIn(request.settings, setting::kMaxLength);
    if (length && used && length != used && request.maxNewTokens && !numberIn(request.given, setting::kMaxNewTokens)) {
        return Observation{
            .facts = fmt::format("Request {} was given max_length={}, but runs to {}.", request.id, *length, *used),
            .cause = fmt::format("The model's generation_config overrides it with max_new_tokens={}.",
                                 *request.maxNewTokens),
            .fix = "Pass max_new_tokens instead."};
    }
    return {};
}

Outcome unused(const Request& request) {
    if (decodingOf(request).strategy != Decoding::Strategy::Greedy || request.given.contains(setting::kSamples))
        return {};
    for (const char* name : {setting::kTemperature, setting::kTopP}) {
        const double given = numberIn(request.given, name).value_or(1);
        if (given == 1 || given == 0) continue;
        return Observation{
            .facts = fmt::format("Request {} was given {}={}, but it is ignored.", request.id, name, given),
            .cause = "do_sample is off, so the request decodes greedily.",
            .fix = "Pass do_sample=True, or remove the setting.",
            .isWarning = true};
    }
    return {};
}

/// The rule that accepts a draft divides by the probability with which the assistant drew it.
Outcome greedyDrafts(const Evidence& seen, const Request& request) {
    const Request* outer = request.draftsFor ? seen.ledger.findRequest(*request.draftsFor) : nullptr;
    if (outer == nullptr || !decodingOf(*outer).sampling.temperature ||
        decodingOf(request).strategy != Decoding::Strategy::Greedy)
        return {};
    return Observation{
        .facts = fmt::format("Request {} samples, but its assistant model drafts greedily.", outer->id),
        .cause = "Speculative sampling assumes sampled drafts, so the output is biased to the assistant's top token.",
        .fix = "Let the assistant sample too, unless drafts are accepted only when they match exactly.",
        .isWarning = true};
}

/// The engine says at each step how it chose.
Outcome notApplied(const Evidence& seen, const FedSequence& sequence) {
    const auto& sampling = seen.step.sampling;
    const auto given = numberIn(sequence.asked->given, setting::kTemperature);
    // Its user may change the settings between two steps of a request.
    if (!sampling || !given || sampling->temperature || sequence.asked->step != seen.step.step) return {};
    return Observation{
        .facts = fmt::format("Request {} was given temperature={}, but step {} samples at temperature 1.",
                             sequence.asked->id, *given, seen.step.step),
        .cause = "The temperature is not passed on to the sampler.",
        .fix = "Divide the logits by it before the softmax.",
        .row = sequence.row};
}

Outcome leavesNoToken(const Evidence& seen, const FedSequence& sequence) {
    const RowRecord* outcome = seen.step.outcomeOf(sequence);
    if (outcome == nullptr || outcome->processed.logits.empty() || outcome->top.logits.empty()) return {};
    if (outcome->processed.logits[0] != -HUGE_VALF) return {};
    const Decoding decoding = decodingOf(*sequence.asked);
    // A beam may well come to a dead end, and a finished row is not chosen for.
    if (!std::isfinite(outcome->top.logits[0]) || decoding.strategy == Decoding::Strategy::Beams ||
        !sequence.at(sequence.fed - 1).isContent() || !decoding.processors)
        return {};
    return Observation{.facts = fmt::format("At step {}, the logits processors rule out every token{}. They are: {}.",
                                            seen.step.step, seen.of(sequence), *decoding.processors),
                       .fix = "Relax them, so that one does not ban every token that the others allow.",
                       .row = sequence.row};
}

Outcome countsPadding(const Evidence& seen, const FedSequence& sequence) {
    const RowRecord* outcome = seen.step.outcomeOf(sequence);
    if (outcome == nullptr || !outcome->paddingEffect) return {};
    const PaddingEffect& effect = *outcome->paddingEffect;
    const bool isEos = std::ranges::count(sequence.asked->eosIds, effect.token) > 0;
    const bool decides = effect.best != effect.bestAlone;
    if (!decides && !(isEos && std::ranges::count(outcome->top.ids, effect.token) > 0)) return {};
    return Observation{
        .facts =
            fmt::format("At step {}, {} counts the padding{} as text, so it penalizes {}{}. {}", seen.step.step,
                        effect.processor, seen.of(sequence), seen.quoter.quote(effect.token), isEos ? ", the EOS" : "",
                        decides ? "Without padding, the row would have a different top token."
                                : "The row is less likely to stop than it would be without padding."),
        .fix = "Pad with a token that is never generated, or give the processor the ids without their padding.",
        .row = sequence.row,
        .isWarning = !decides};
}

Outcome judgeGenerationSettings(const Evidence& seen) {
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        if (sequence.asked == nullptr) return {};
        if (seen.ledger.knowsInput()) return notApplied(seen, sequence);
        const Request& asked = *sequence.asked;
        Outcome given = asked.step == seen.step.step ? graver(replaced(asked), unused(asked)) : Outcome();
        return graver(graver(std::move(given), greedyDrafts(seen, asked)),
                      graver(leavesNoToken(seen, sequence), countsPadding(seen, sequence)));
    });
}

}  // namespace

Rule generationSettings() {
    return {.name = "generation-settings",
            .holdsWhen = "generation uses the settings that were passed, and padding affects no logits processor",
            .view = RuleView::Requests,
            .check = judgeGenerationSettings};
}

}  // namespace genscope::rules
