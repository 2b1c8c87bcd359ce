#include "core/check/ranks.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/strings.h"
#include "core/check/distances.h"
#include "core/check/rule.h"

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

    Finding finding(int64_t row, const std::string& what, const char* cause) const {
        const auto step = ours.recordOrStandIn(here.step);
        return {.rule = kRankRule,
                .severity = kError,
                .step = here.step,
                .lastStep = here.step,
                .row = row,
                .message = fmt::format("At step {}, ranks {} and {} share one sharded model, but {}. Their partial "
                                       "results are summed all the same. {}.",
                                       here.step, rankOf(ours), rankOf(theirs), what, cause),
                .source = step->source,
                .request = step->sequenceAt(std::min(row, step->rows - 1), 0).request,
                .rank = rankOf(ours),
                .quotesInput = true};
    }
    std::string tokens(int64_t first, int64_t second) const {
        TokenQuoter quoter([&](int64_t id) { return ours.piece(here.model, id); });
        return first == kNoToken || second == kNoToken
                   ? "a token on one of them only"
                   : fmt::format("{} and {}", quoter.quote(first), quoter.quote(second));
    }
};

constexpr const char* kOwnDraws =
    "Each samples with its own random numbers. Seed them alike, or sample on one rank and broadcast the token";

std::optional<Finding> judgeInputs(const RankPair& calls, bool followsStep) {
    const auto& [ours, theirs, here, there] = calls;
    constexpr const char* kOwnInputs =
        "Give every rank of the model the same batch, and split the data only between copies of it";
    if (here.rows != there.rows || here.fed != there.fed) {
        return calls.finding(
            0, fmt::format("feed {} × {} and {} × {} positions", here.rows, here.fed, there.rows, there.fed),
            kOwnInputs);
    }
    for (int64_t place = 0; place < here.rows * here.fed; ++place) {
        const int64_t row = place / here.fed;
        const int64_t first = here.idAt(row, place % here.fed);
        const int64_t second = there.idAt(row, place % here.fed);
        if (first == second) continue;
        const bool isChoice = followsStep && place % here.fed == here.fed - 1;
        return calls.finding(row, "feed different tokens: " + calls.tokens(first, second),
                             isChoice ? kOwnDraws : kOwnInputs);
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
    const bool agree =
        !haveLogits || logitDistance(first->rowRecords[row].top.logits, second->rowRecords[row].top.logits) <=
                           toleranceOf(ours.model(here.model).dtype);
    return calls.finding(row, "choose different tokens: " + calls.tokens(*differ.in1, *differ.in2),
                         agree ? kOwnDraws
                               : "Their logits differ too, so each probably holds only its shard of the head's. Gather "
                                 "them before choosing");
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
        0, fmt::format("rank {} stops there while the other goes on", rankOf(shorter)),
        "Have one rank decide when to stop, and broadcast that");
}

/// The traces whose names are those of its other ranks. Some may be left from an earlier run.
std::vector<Path> tracesBeside(const TraceReader& trace) {
    std::vector<Path> files;
    if (trace.session().group.empty()) return files;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(absolute(trace.path()).parent_path(), ignored)) {
        if (entry.path().stem().stem() == trace.path().stem().stem() && isTraceFile(entry.path()))
            files.push_back(entry.path());
    }
    return files;
}

/// A rank that is damaged, or is being written on another machine, must not pass for one that is clean.
void noteUnreadableRanks(const Ranks& ranks, Verdict& verdict) {
    for (const Path& file : tracesBeside(*ranks.front())) {
        const auto isOpen = [&](const auto& each) { return each->path().filename() == file.filename(); };
        if (!file.stem().extension().string().starts_with(".rank") || std::ranges::any_of(ranks, isOpen)) continue;
        try {
            const TraceReader ofEarlierRun(file);
        } catch (const InputError& error) {
            verdict.complete = false;
            verdict.remarks.push_back(fmt::format("{} was not judged: {}", file.filename().string(), error.cause()));
        }
    }
}

}  // namespace

Ranks otherRanksOf(const TraceReader& trace) {
    Ranks ranks;
    for (const Path& file : tracesBeside(trace)) {
        try {
            const auto other = std::make_shared<TraceReader>(file);
            if (other->session().group == trace.session().group && other->session().rank != trace.session().rank)
                ranks.push_back(other);
        } catch (const InputError& error) {
            log::warn(error.what());
        }
    }
    return ranks;
}

Ranks openRun(std::span<const std::string> files, int64_t branch) {
    std::map<int64_t, std::shared_ptr<TraceReader>> byRank;
    for (const std::string& file : files) {
        const auto trace = std::make_shared<TraceReader>(file, branch);
        const TraceReader& first = byRank.empty() ? *trace : *byRank.begin()->second;
        if (files.size() > 1 && (!trace->session().rank || trace->session().group != first.session().group))
            throw InputError(file, "the traces are not the ranks of one run; check them one by one");
        byRank.try_emplace(rankOf(*trace), trace);
    }
    for (const auto& other : otherRanksOf(*byRank.begin()->second)) byRank.try_emplace(rankOf(*other), other);
    Ranks ranks;
    for (const auto& entry : byRank) ranks.push_back(entry.second);
    return ranks;
}

void judgeRanks(const Ranks& ranks, Verdict& verdict) {
    if (!ranks.empty()) noteUnreadableRanks(ranks, verdict);
    std::optional<Finding> earliest;
    for (const auto& ours : ranks) {
        if (ours->session().redacted) return;
        for (const auto& [id, model] : ours->models()) {
            for (const int64_t rank : model.ranks) {
                const auto theirs = std::ranges::find(ranks, rank, [](const auto& each) { return rankOf(*each); });
                if (theirs == ranks.end())
                    verdict.unchecked.try_emplace(kRankRule, fmt::format("the trace of rank {} is not there", rank));
                // Each is held against the first of its model's ranks.
                if (theirs == ranks.end() || *theirs == ours || rankOf(*ours) != model.ranks.front()) continue;
                if (ours->steps().first() > 0 || (*theirs)->steps().first() > 0) {
                    verdict.unchecked.try_emplace(kRankRule,
                                                  "the first steps were dropped, so the rest cannot be paired");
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

void merge(Verdict& run, Verdict own, std::optional<int64_t> rank) {
    for (Finding& finding : own.findings) {
        const auto isSame = [&](const Finding& known) {
            return known.rank != rank && known.rule == finding.rule && known.step == finding.step;
        };
        finding.rank = rank;
        if (std::ranges::none_of(run.findings, isSame)) run.findings.push_back(std::move(finding));
    }
    std::ranges::stable_sort(run.findings, {}, &Finding::step);
    run.unchecked.merge(own.unchecked);
    for (std::string& remark : own.remarks) {
        if (std::ranges::count(run.remarks, remark) == 0) run.remarks.push_back(std::move(remark));
    }
    if (run.complete != false) run.complete = own.complete;
}

namespace rules {
Rule rankAgreement() {
    return {.name = "rank-agreement",
            .holdsWhen = "ranks that share one sharded model feed and choose the same tokens",
            .view = RuleView::Placement};
}
}  // namespace rules

}  // namespace genscope
