#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

constexpr const char* kCountNewTokens = "Apply the limit to the generated tokens, counted from the end of the prompt.";

bool stopsAt(const Request& request, int64_t id) {
    return std::ranges::count(request.eosIds, id) > 0;
}

/// Nothing unless the token should have ended the request. Whoever wants a fixed length gives no EOS, or none that
/// exists.
Outcome ranPast(const ReturnedRequest& answered, int64_t id, const std::string& where) {
    const auto& [request, model, quoter] = answered;
    if (stopsAt(request, id)) {
        const bool hasOwnCriteria = decodingOf(request).wasGivenCriteria;
        const Cause why =
            hasDrafts(request)
                ? Cause{"The EOS was in the middle of an accepted draft, and only the last token was checked.",
                        "Cut each draft at its first EOS."}
            : hasOwnCriteria ? Cause{"The stopping criteria that were passed replace the EOS check.",
                                     "If you do this on purpose, ignore this warning."}
                             : Cause{"The loop does not check for this EOS.", "Stop a row at any of its EOS ids."};
        return withCause(why, {.facts = fmt::format("Request {} generated its EOS, {}, {}, but continued past it.",
                                                    request.id, quoter.quote(id), where),
                               .isWarning = hasOwnCriteria});
    }
    const auto exists = [&](int64_t eos) { return Range{0, model.vocabulary}.contains(eos); };
    const auto isInPrompt = [&](const Prompt& prompt) { return std::ranges::count(prompt.ids, id) > 0; };
    const bool endsTurn =
        model.tokens.chat && model.tokens.chat->endOfTurn == id && std::ranges::any_of(request.prompts, isInPrompt);
    if ((!endsTurn && model.tokens.eos != id) || std::ranges::none_of(request.eosIds, exists)) return {};
    return Observation{.facts = fmt::format("Request {} generated {} {}, but did not stop. That token is {}.",
                                            request.id, quoter.quote(id), where,
                                            endsTurn ? "how the chat template ends a turn" : "the tokenizer's EOS"),
                       .cause = fmt::format("The request's EOS ids are only {}.", fmt::join(request.eosIds, ", ")),
                       .fix = "Add the token to eos_token_id, unless you generate past it on purpose.",
                       .isWarning = true};
}

Outcome wrongLength(const Request& request) {
    const int64_t length = std::ssize(request.returned[0]);
    const Decoding decoding = decodingOf(request);
    const bool isCustom = decoding.strategy == Decoding::Strategy::Custom;
    const auto ended = [&](const std::vector<int64_t>& row) {
        return std::ranges::any_of(row, [&](int64_t id) { return stopsAt(request, id); });
    };
    const bool hasOtherReason = decoding.hasOtherCriteria || isCustom;
    if (decoding.hasDefaultLimit && !hasOtherReason && !request.eosIds.empty() &&
        !std::ranges::all_of(request.returned, ended)) {
        return Observation{.facts = fmt::format("Request {} was cut off after {}, before an EOS.", request.id,
                                                countOf(length, "new token")),
                           .cause =
                               "Neither the call nor the model's generation_config sets a length, so the library's "
                               "default limit applies.",
                           .fix = "Pass max_new_tokens if you need more.",
                           .isWarning = true};
    }
    if (!request.maxNewTokens || isCustom) return {};
    if (length > *request.maxNewTokens) {
        return Observation{
            .facts = fmt::format("Request {} returned {}, past its max_new_tokens of {}.", request.id,
                                 countOf(length, "new token"), *request.maxNewTokens),
            .cause = hasDrafts(request) ? "A whole draft was accepted at the end." : "",
            .fix = hasDrafts(request) ? "Cut each draft to the number of tokens that remain." : kCountNewTokens};
    }
    if (length == *request.maxNewTokens || hasOtherReason || decoding.strategy == Decoding::Strategy::Beams ||
        std::ranges::all_of(request.returned, ended))
        return {};
    return Observation{
        .facts = fmt::format(
            "Request {} stopped early, after {} of its {} new tokens, with no EOS and no other stopping criterion.",
            request.id, length, *request.maxNewTokens),
        .fix = kCountNewTokens};
}

Outcome stopsForOthers(const Evidence& seen, const FedSequence& sequence) {
    const RowRecord* outcome = seen.step.outcomeOf(sequence);
    if (outcome == nullptr || outcome->goesOnAlone.empty()) return {};
    return Observation{
        .facts = fmt::format(
            "At step {}, {} stops the whole batch. Row {} has not ended, and a copy of that criterion lets it go on "
            "when it is given that row alone.",
            seen.step.step, outcome->goesOnAlone, sequence.row),
        .cause = "The criterion stops every row because of another row.",
        .fix = "Return one answer for each row, unless one row is meant to end them all.",
        .row = sequence.row,
        .isWarning = true};
}

Outcome judgeStopCondition(const Evidence& seen) {
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        if (Outcome outcome = stopsForOthers(seen, sequence)) return outcome;
        if (sequence.asked == nullptr || !sequence.goesOn() || sequence.before->request != sequence.request) return {};
        const StepRecord& last = *sequence.lastStep;
        const int64_t id = last.chosenFor(*sequence.before);
        const RowRecord* before = last.outcomeOf(*sequence.before);
        if (id == kNoToken || before == nullptr || !before->stop.empty() || seen.step.chosenFor(sequence) == kNoToken)
            return {};
        Outcome outcome = ranPast({*sequence.asked, seen.model, seen.quoter}, id,
                                  fmt::format("at step {}{}", last.step, seen.ofRow(sequence.row)));
        if (outcome) {
            outcome->row = sequence.row;
            outcome->marks = {
                {.row = sequence.row, .slot = sequence.past, .expected = "the end", .seen = "more tokens"}};
        }
        return outcome;
    });
}

/// Beams and drafts do not show each choice, so what came back is judged too.
Outcome stopOfAnswer(const ReturnedRequest& answered) {
    const Request& request = answered.request;
    if (request.returned.empty()) return {};
    const auto pad = decodingOf(request).pad;
    const auto isContent = [&](int64_t id) { return id >= 0 && id != pad && !stopsAt(request, id); };
    Outcome gravest;
    for (const std::vector<int64_t>& row : request.returned) {
        const int64_t last = std::ranges::find_if(row.rbegin(), row.rend(), isContent).base() - row.begin() - 1;
        for (int64_t index = 0; index < last && !foundError(gravest); ++index) {
            const std::string where = fmt::format("as new token {} of {}", index + 1, last + 1);
            gravest = graver(std::move(gravest), ranPast(answered, row[index], where));
        }
    }
    return graver(std::move(gravest), wrongLength(request));
}

}  // namespace

Rule stopCondition() {
    return {.name = "stop-condition",
            .holdsWhen = "generation stops at an EOS token, at the end of the turn, or at the requested length",
            .view = RuleView::Requests,
            .check = judgeStopCondition,
            .checkAnswer = stopOfAnswer};
}

}  // namespace genscope::rules
