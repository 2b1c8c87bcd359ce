#include "core/check/ranks.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/compare/probes.h"

namespace genscope {
namespace {

constexpr const char* kRankRule = "rank-agreement";

int64_t rankOf(const TraceReader& trace) {
    return trace.session().rank.value_or(0);
}

/// Those of the models that it shares with another rank.
std::vector<const StepOutline*> sharedSteps(const TraceReader& trace, int64_t other) {
    std::vector<const StepOutline*> steps;
    for (const StepOutline& step : trace.steps()) {
        if (step.fed > 0 && std::ranges::count(trace.model(step.model).ranks, other) > 0) steps.push_back(&step);
    }
    return steps;
}

/// The same call of one model, on two of its ranks.
struct RankPair {
    const TraceReader& ours;
    const TraceReader& theirs;
    const StepOutline& here;
    const StepOutline& there;

    Finding finding(int64_t row, const std::string& what, const Cause& why) const {
        const std::string facts = fmt::format(
            "At step {}, ranks {} and {} share one sharded model, but {}. Their partial results are still summed.",
            here.step, rankOf(ours), rankOf(theirs), what);
        Finding found = findingOf(kRankRule, withCause(why, {.facts = facts, .row = row}),
                                  *ours.recordOrStandIn(here.step), ours.model(here.model));
        found.rank = rankOf(ours);
        found.trace = ours.path().filename();
        found.quotesInput = true;
        return found;
    }
    std::string tokens(int64_t first, int64_t second) const {
        TokenQuoter quoter([&](int64_t id) { return ours.piece(here.model, id); });
        return first == kNoToken || second == kNoToken
                   ? "only one of them has a token"
                   : fmt::format("{} and {}", quoter.quote(first), quoter.quote(second));
    }
};

Cause ownDraws() {
    return {"Each rank samples with its own random numbers.",
            "Give all ranks the same seed, or sample on one rank and broadcast the token."};
}

std::optional<Finding> judgeInputs(const RankPair& calls, bool followsStep) {
    const auto& [ours, theirs, here, there] = calls;
    const Cause ownInputs{.fix = "Give all ranks of a model the same batch. Split data only between its replicas."};
    if (here.rows != there.rows || here.fed != there.fed) {
        return calls.finding(
            0, fmt::format("they feed {} × {} and {} × {} positions", here.rows, here.fed, there.rows, there.fed),
            ownInputs);
    }
    for (int64_t place = 0; place < here.rows * here.fed; ++place) {
        const int64_t row = place / here.fed;
        const int64_t first = here.idAt(row, place % here.fed);
        const int64_t second = there.idAt(row, place % here.fed);
        if (first == second) continue;
        const bool isChoice = followsStep && place % here.fed == here.fed - 1;
        return calls.finding(row, "they feed different tokens: " + calls.tokens(first, second),
                             isChoice ? ownDraws() : ownInputs);
    }
    return std::nullopt;
}

std::optional<Finding> judgeChoices(const RankPair& calls) {
    const auto& [ours, theirs, here, there] = calls;
    const auto differ = std::ranges::mismatch(here.chosen, there.chosen);
    if (differ.in1 == here.chosen.end() || differ.in2 == there.chosen.end()) return std::nullopt;
    const int64_t row = differ.in1 - here.chosen.begin();
    const auto first = ours.recordOrStandIn(here.step);
    const auto second = theirs.recordOrStandIn(there.step);
    const bool haveLogits = row < std::ssize(first->rowRecords) && row < std::ssize(second->rowRecords);
    const auto logitsOf = [&](const StepRecord& step) {
        return Probes{{}, haveLogits ? step.rowRecords[row].top : TopK()};
    };
    const Tolerance tolerance(ours.model(here.model).dtype);
    const bool agree = !compare(distancesBetween(logitsOf(*first), logitsOf(*second)), tolerance).differs();
    const Cause sharded{"Their logits differ too, so each rank probably holds only its shard of the LM head's output.",
                        "Gather the logits before choosing a token."};
    return calls.finding(row, "they choose different tokens: " + calls.tokens(*differ.in1, *differ.in2),
                         agree ? ownDraws() : sharded);
}

std::optional<Finding> judgePair(const TraceReader& ours, const TraceReader& theirs) {
    const auto here = sharedSteps(ours, rankOf(theirs));
    const auto there = sharedSteps(theirs, rankOf(ours));
    const size_t count = std::min(here.size(), there.size());
    for (size_t index = 0; index < count; ++index) {
        const RankPair calls{ours, theirs, *here[index], *there[index]};
        if (auto finding = judgeInputs(calls, index > 0 && !here[index - 1]->choseAny())) return finding;
        if (auto finding = judgeChoices(calls)) return finding;
    }
    const TraceReader& shorter = here.size() < there.size() ? ours : theirs;
    if (count == 0 || here.size() == there.size() || shorter.isComplete() != true) return std::nullopt;
    return RankPair{ours, theirs, *here[count - 1], *there[count - 1]}.finding(
        0, fmt::format("rank {} stops there while the other continues", rankOf(shorter)),
        {.fix = "Let one rank decide when to stop, and broadcast its decision."});
}

}  // namespace

std::string describeMissingRank(int64_t rank) {
    return fmt::format("the trace of rank {} is missing", rank);
}

void judgeRanks(const Ranks& ranks, Verdict& verdict) {
    std::optional<Finding> earliest;
    for (const auto& ours : ranks) {
        if (ours->session().redacted) return;
        for (const auto& [id, model] : ours->models()) {
            for (const int64_t rank : model.ranks) {
                const auto theirs = std::ranges::find(ranks, rank, [](const auto& each) { return rankOf(*each); });
                if (theirs == ranks.end()) {
                    const std::string why = describeMissingRank(rank);
                    verdict.unchecked.try_emplace(kRankRule, why);
                    markIncomplete(verdict, why);
                }
                // Each is held against the first of its model's ranks.
                if (theirs == ranks.end() || *theirs == ours || rankOf(*ours) != model.ranks.front()) continue;
                if (ours->steps().first() > 0 || (*theirs)->steps().first() > 0) {
                    verdict.unchecked.try_emplace(kRankRule, "the first steps were dropped, so steps cannot be paired");
                    continue;
                }
                auto finding = judgePair(*ours, **theirs);
                if (finding && (!earliest || finding->step < earliest->step)) earliest = std::move(finding);
            }
        }
    }
    if (!earliest) return;
    verdict.unchecked.erase(kRankRule);
    const auto later = std::ranges::lower_bound(verdict.findings, earliest->step, {}, &Finding::step);
    for (Finding& finding : std::ranges::subrange(later, verdict.findings.end())) {
        if (finding.follows.empty() && finding.rule == "reference-mismatch") finding.follows = kRankRule;
    }
    verdict.findings.insert(later, std::move(*earliest));
}

namespace rules {
Rule rankAgreement() {
    return {.name = "rank-agreement",
            .holdsWhen = "ranks that share one sharded model feed and choose the same tokens",
            .view = RuleView::Placement};
}
}  // namespace rules

}  // namespace genscope
