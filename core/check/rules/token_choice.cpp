// A loop may feed any token on purpose. So each of these needs a pattern that no text and no grammar would make.

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

using Choices = std::span<const Taken>;

constexpr double kNoChance = 1e-4;
constexpr int64_t kEnoughChoices = 3;

Outcome takesLeastLikely(const Evidence& seen, Choices choices) {
    std::vector<const Taken*> worst;
    for (const Taken& each : choices) {
        // A row that has ended is filled with one token.
        const bool isFiller = !each.wasDrawn() && !worst.empty() && worst.back()->token == each.token;
        if (each.token == each.leastLikely && !each.isAmongTop() && !isFiller) worst.push_back(&each);
    }
    const auto isForced = [](const Taken* each) { return each->wasDrawn() && each->draw->likeliest == each->token; };
    double chance = 1;
    for (size_t count = 0; count < worst.size(); ++count)
        chance *= static_cast<double>(choices.size() - count) / static_cast<double>(count + 1) /
                  static_cast<double>(seen.model.vocabulary);
    if (worst.size() < 2 || (chance > kNoChance && !std::ranges::all_of(worst, isForced))) return {};
    return Observation{
        .facts = fmt::format(
            "The loop takes the least likely of all {} tokens {} times in {} choices, first {} after step {}.",
            seen.model.vocabulary, worst.size(), choices.size(), seen.quoter.quote(worst[0]->token), worst[0]->step),
        .cause = isForced(worst[0]) ? "By the time that it is drawn, the sampler has made it the likeliest." : "",
        .fix = "Check the sampler's thresholds, the direction of its sort and the sign of its scores.",
        .since = worst[0]->step};
}

/// The gap between the whole numbers near `id` that a type with so many significant bits can hold.
int64_t spacingAt(int64_t id, int bits) {
    return int64_t{1} << std::max(static_cast<int>(std::bit_width(static_cast<uint64_t>(id))) - bits, 0);
}

Outcome roundsIds(const Evidence& /*seen*/, Choices choices) {
    for (const auto& [dtype, bits] : {std::pair("bfloat16", 8), {"float16", 11}}) {
        std::set<int64_t> tokens;
        std::vector<std::pair<const Taken*, int64_t>> rounded;
        double chance = 1;
        for (const Taken& each : choices) {
            const int64_t spacing = spacingAt(each.token, bits);
            chance = each.token % spacing != 0          ? HUGE_VAL
                     : tokens.insert(each.token).second ? chance / static_cast<double>(spacing)
                                                        : chance;
            const auto near = std::ranges::find_if(
                each.top.ids, [&](int64_t id) { return 2 * std::abs(id - each.token) <= spacing; });
            if (!each.isAmongTop() && near != each.top.ids.end()) rounded.emplace_back(&each, *near);
        }
        if (rounded.size() < 2 || chance > 10 * kNoChance) continue;
        const auto& [first, meant] = rounded[0];
        return Observation{
            .facts = fmt::format(
                "Every token id that the loop takes is a number that {} can hold. After step {} it takes {}, "
                "which is not among the likeliest, though {} is.",
                dtype, first->step, first->token, meant),
            .cause =
                fmt::format("The ids pass through {}, which rounds those above {} to other tokens.", dtype, 1 << bits),
            .fix = "Keep token ids in an integer type.",
            .since = std::ranges::find_if_not(choices, &Taken::isAmongTop)->step};
    }
    return {};
}

Outcome takesNeighbour(const Evidence& /*seen*/, Choices choices) {
    const auto offsetOf = [](const Taken& each) {
        return each.token - (each.draw ? each.draw->index : each.top.ids[0]);
    };
    const int64_t offset = offsetOf(choices[0]);
    std::set<int64_t> tokens;
    for (const Taken& each : choices) {
        // A draw among a few candidates gives a place in their list.
        const bool isOfIds = !each.draw || each.draw->likeliest == each.top.ids[0];
        if (offsetOf(each) != offset || !isOfIds) return {};
        if (!each.isAmongTop()) tokens.insert(each.token);
    }
    if (offset == 0 || std::ssize(tokens) < kEnoughChoices) return {};
    return Observation{
        .facts = fmt::format("From step {} on, each token that the loop feeds has the id of the one that {}, {} {}.",
                             choices[0].step, choices[0].draw ? "was drawn" : "is likeliest",
                             offset > 0 ? "plus" : "minus", std::abs(offset)),
        .fix =
            "Check the offset between the logits and the vocabulary, unless the model's output ids are meant to be "
            "shifted.",
        .since = choices[0].step,
        .isWarning = true};
}

Outcome readsWrongPosition(const Evidence& seen, Choices choices) {
    const Taken& first = choices[0];
    const auto isGreedy = [](const Taken& each) { return !each.draw && each.token == each.top.ids[0]; };
    const bool isOfFirst = first.token == first.bestAtFirst;
    if (first.draw || first.isAmongTop() || (!isOfFirst && first.token != first.bestBeforeLast) ||
        std::ssize(choices) <= kEnoughChoices || !std::ranges::all_of(choices.subspan(1), isGreedy))
        return {};
    return Observation{
        .facts =
            fmt::format("The loop takes the likeliest token at each step but step {}, where it takes {}. That is "
                        "what the model predicts after the prompt's {}, and not after its last.",
                        first.step, seen.quoter.quote(first.token), isOfFirst ? "first token" : "last token but one"),
        .cause = "The first new token is read from the logits of the wrong position.",
        .fix = "Take the logits of the prompt's last position, unless you force that token on purpose.",
        .since = first.step,
        .isWarning = true};
}

/// A benchmark may feed zeros too, but it has no use for a tokenizer.
Outcome takesZero(const Evidence& seen, Choices choices) {
    const auto isZero = [](const Taken& each) { return each.token == 0; };
    if (!std::ranges::all_of(choices, isZero) ||
        std::ranges::count(choices, false, &Taken::isAmongTop) <= kEnoughChoices || seen.quoter.piece(0).empty())
        return {};
    return Observation{
        .facts = fmt::format("From step {} on, the loop always takes {}, even where the model finds it unlikely.",
                             choices[0].step, seen.quoter.quote(0)),
        .cause = "Index 0 is what argmax gives when the sampler has turned every score into NaN or minus infinity.",
        .fix =
            "Check its filters, and its arithmetic on scores that are already minus infinity, unless you feed that "
            "token on purpose.",
        .since = choices[0].step,
        .isWarning = true};
}

Outcome takesRankForId(const Evidence& /*seen*/, Choices choices) {
    const auto isRank = [](const Taken& each) { return each.wasDrawn() && each.draw->likeliest == 0; };
    const auto tells = [](const Taken& each) {
        return each.top.ids[0] != 0 && !each.isAmongTop() && each.draw->peak < 1;
    };
    if (!std::ranges::all_of(choices, isRank) || std::ranges::count_if(choices, tells) < kEnoughChoices) return {};
    return Observation{
        .facts = fmt::format("From step {} on, the loop draws from probabilities whose largest comes first, and "
                             "feeds the index that it drew as the token.",
                             choices[0].step),
        .cause = "The index is a place in the sorted list, and is never mapped back to its token id.",
        .fix = "Gather the token from the indices that the sort or topk returned.",
        .since = choices[0].step};
}

Outcome drawsFlatly(const Evidence& seen, Choices choices) {
    constexpr double kFlat = 3;  // times the uniform probability. A softmax of probabilities reaches at most e
    constexpr double kPeaked = 12;
    std::vector<const Taken*> flat;
    for (const Taken& each : choices) {
        const double width = each.draw ? static_cast<double>(each.draw->width) : 0;
        if (!each.wasDrawn() || 2 * each.draw->width < seen.model.vocabulary || each.draw->peak * width > kFlat)
            return {};
        if (!each.top.probabilities.empty() && each.top.probabilities[0] * width > kPeaked) flat.push_back(&each);
    }
    if (std::ssize(flat) < kEnoughChoices) return {};
    const auto isSoftmaxOfIt = [](const Taken* each) {
        const double peak = each->top.probabilities[0];
        return std::abs(std::log(each->draw->peak * static_cast<double>(each->draw->width + 1)) - peak) < peak / 20;
    };
    const bool isTwice = std::ranges::all_of(flat, isSoftmaxOfIt);
    return Observation{
        .facts = fmt::format("The loop draws from a nearly uniform distribution. After step {} the model gives its "
                             "likeliest token {:.2g}, and the sampler gives none more than {:.2g}.",
                             flat[0]->step, flat[0]->top.probabilities[0], flat[0]->draw->peak),
        .cause = isTwice ? "Softmax is applied twice: to the logits, and then to the probabilities." : "",
        .fix = isTwice ? "Apply it once." : "Check the temperature and the softmax, unless you want random tokens.",
        .since = choices[0].step,
        .isWarning = !isTwice};
}

/// Guidance and ensembles share every draw among rows whose logits differ. Samples of one prompt should share none.
Outcome sharesDraw(const Evidence& seen) {
    const auto& rows = seen.choices.rows();
    const auto isAlike = [&](size_t at) {
        return std::ranges::all_of(rows, [&](const auto& row) {
            return at < row.size() && row[at].draw && row[at].token == rows[0][at].token &&
                   row[at].top.ids == rows[0][at].top.ids;
        });
    };
    if (rows.size() < 2 || !isAlike(0)) return {};
    double chance = 1;  // that draws of their own would be as alike
    size_t count = 0;
    for (; count < rows[0].size() && isAlike(count); ++count)
        chance *= std::pow(rows[0][count].draw->peak, static_cast<double>(rows.size() - 1));
    const bool isCopied = rows[0][0].sharesDraw;
    const bool partLater = count < rows[0].size() && rows[0][count].draw && !rows[0][count].sharesDraw;
    constexpr double kFewSamples = 0.5;
    if (chance > (isCopied && partLater ? kFewSamples : kNoChance * kNoChance)) return {};
    const std::string tokens = count == 1 ? "first token" : fmt::format("first {} tokens", count);
    return Observation{.facts = fmt::format("All {} rows of the batch sample from one prompt, but get the same {}.",
                                            rows.size(), tokens),
                       .cause = isCopied ? "Only one token is drawn, and it is copied to every row."
                                         : "Each row draws for itself, but with the same random numbers.",
                       .fix = isCopied ? "Sample once for each row, unless the samples are meant to begin alike."
                                       : "Seed the generator once, unless the samples are meant to be equal.",
                       .since = rows[0][0].step,
                       .isWarning = true};
}

Outcome judgeTokenChoice(const Evidence& seen) {
    Outcome gravest = sharesDraw(seen);
    for (size_t row = 0; row < seen.choices.rows().size() && !foundError(gravest); ++row) {
        const Choices choices = seen.choices.rows()[row];
        if (choices.size() < 2) continue;
        Outcome outcome = gravestOf(std::array{takesLeastLikely, roundsIds, takesRankForId, drawsFlatly, takesNeighbour,
                                               readsWrongPosition, takesZero},
                                    [&](const auto judge) { return judge(seen, choices); });
        if (outcome) outcome->row = static_cast<int64_t>(row);
        gravest = graver(std::move(gravest), std::move(outcome));
    }
    if (gravest && seen.step.draws) gravest->places = seen.step.draws->places;
    return gravest;
}

}  // namespace

Rule tokenChoice() {
    return {.name = "token-choice",
            .holdsWhen = "a hand-written loop takes tokens as a sampler would, with one draw for each sample",
            .view = RuleView::Requests,
            .check = judgeTokenChoice};
}

}  // namespace genscope::rules
