#include "core/check/checker.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/choices.h"
#include "core/check/reference_gaps.h"
#include "core/check/reference_parts.h"
#include "core/check/witnesses.h"
#include "core/trace/copy.h"

namespace genscope {
namespace {

constexpr size_t kMaxFindingsOfRule = 100;
constexpr size_t kMaxRemarks = 20;
constexpr const char* kNoReference = "no reference was run";

void addRemarks(Verdict& verdict, std::span<const std::string> remarks) {
    for (const std::string& remark : remarks) {
        if (verdict.remarks.size() < kMaxRemarks && std::ranges::count(verdict.remarks, remark) == 0)
            verdict.remarks.push_back(remark);
    }
}

/// A suspicion falls if the reference agrees with its steps, and is an error if the reference diverges from them.
void settleSuspicions(Verdict& verdict, const ReferenceCoverage& coverage) {
    const auto countAt = [](const Finding& finding, const std::set<int64_t>& steps) {
        return std::distance(steps.lower_bound(finding.step), steps.upper_bound(finding.lastStep));
    };
    for (Finding& finding : verdict.findings) {
        if (!finding.isSuspicion || countAt(finding, coverage.wrong) == 0) continue;
        finding.severity = kError;
        finding.isSuspicion = false;
    }
    std::erase_if(verdict.findings, [&](const Finding& finding) {
        return finding.isSuspicion && countAt(finding, coverage.doubtful) == 0 &&
               countAt(finding, coverage.judged) > finding.lastStep - finding.step;
    });
}

/// Errors have room of their own, so that no number of warnings crowds one out.
bool isFull(const Verdict& verdict, const Rule& rule, const std::string& severity) {
    const auto isAlike = [&](const Finding& each) { return each.rule == rule.name && each.severity == severity; };
    return std::cmp_greater_equal(std::ranges::count_if(verdict.findings, isAlike), kMaxFindingsOfRule);
}

Request requestOrStandIn(const TraceReader& trace, int64_t id, Verdict& verdict) {
    try {
        if (auto request = trace.request(id)) return std::move(*request);
    } catch (const InputError&) {
        addRemarks(verdict, {{"a request's record is damaged, so its steps were not checked against it"}});
    }
    return {.id = id, .inferred = true};
}

PieceOf piecesIn(const TraceReader& trace, int64_t model) {
    return [&trace, model](int64_t id) { return trace.piece(model, id); };
}

Verdict storedIn(const TraceReader& trace) {
    const auto stored = trace.attachments<Verdict>();
    if (stored.empty())
        throw InputError(trace.path(), trace.session().redacted
                                           ? "the trace is redacted, and has lost its findings"
                                           : "the trace was cut out of another, and has lost its findings");
    Verdict verdict = stored.back();
    if (verdict.complete == false && verdict.lost.empty()) markIncomplete(verdict, describeUnclosed());
    return verdict;
}

Verdict ordered(Verdict verdict) {
    auto& findings = verdict.findings;
    std::ranges::stable_sort(findings, {},
                             [](const Finding& finding) { return std::pair(finding.step, findRule(finding.rule)); });
    for (auto effect = findings.begin(); effect != findings.end(); ++effect) {
        const auto cause = std::find_if(findings.begin(), effect, [&](const Finding& earlier) {
            return isError(earlier) && explains(earlier, *effect);
        });
        if (cause != effect) effect->follows = cause->follows.empty() ? cause->rule : cause->follows;
        verdict.unchecked.erase(effect->rule);
    }
    return verdict;
}

}  // namespace

bool Checker::note(const Rule& rule, Observation observation, const Evidence& seen, bool quotes) {
    const StepRecord& step = seen.step;
    if (observation.isUnchecked) {
        found_.unchecked.try_emplace(rule.name, observation.facts);
        return false;
    }
    for (Mark& mark : observation.marks) mark.step = step.step;
    const std::string severity = observation.isWarning || observation.isSuspicion ? kWarning : kError;
    const auto open = open_.find({&rule, step.model, severity});
    if (open != open_.end()) {
        Finding& latest = found_.findings[open->second];
        if (latest.lastStep == lastStepOf_[step.model] || isFull(found_, rule, severity)) {
            latest.lastStep = step.step;
            const size_t room = 4 * kMaxMarks - latest.marks.size();
            std::copy_n(observation.marks.begin(), std::min(room, observation.marks.size()),
                        std::back_inserter(latest.marks));
            return false;
        }
    }
    open_[{&rule, step.model, severity}] = found_.findings.size();
    found_.findings.push_back(findingOf(rule.name, std::move(observation), step, seen.model));
    found_.findings.back().quotesInput = quotes;
    return true;
}

bool Checker::add(const std::shared_ptr<const StepRecord>& step, const ModelInfo& model,
                  std::span<const Segment> sequenceSegments, std::span<const Request> requests, const PieceOf& pieceOf,
                  const std::function<std::string(int64_t)>& nameOfEnded) {
    for (const Request& request : requests) ledger_.addRequest(request);
    ledger_.begin(step, sequenceSegments);
    TokenQuoter quoter(pieceOf);
    ChoiceLog& choices = choices_[step->model];
    choices.add(*step, model, ledger_);
    const Evidence evidence{*step, model, ledger_, quoter, nameOfEnded, choices};
    for (const char* note : deliberateUsesIn(evidence)) addOnce(found_.notes, note);
    bool isNews = false;
    for (const Rule& rule : allRules()) {
        // A step that feeds nothing stands for an exception outside the model.
        if (rule.check == nullptr || (step->fed == 0 && rule.name != std::string_view("step-failed"))) continue;
        Outcome outcome = rule.check(evidence);
        const bool quotes = quoter.takeQuoted();
        if (outcome) isNews = note(rule, std::move(*outcome), evidence, quotes) || isNews;
    }
    for (const FedSequence& sequence : ledger_.sequences()) {
        if (sequence.asked != nullptr && !ledger_.knowsInput() && !step->pool)
            lastStepFor_[sequence.asked->id] = step->step;
        // Drafts are judged by the model that accepts them.
        const bool isDraft = sequence.asked != nullptr && sequence.asked->draftsFor;
        if (!sequence.request || sequence.past >= endOf(sequence) || step->failed || isDraft ||
            !step->feedsContent(sequence.row, {sequence.begin, sequence.begin + sequence.fed}))
            continue;
        Judgeable& own = judgeable_.try_emplace(*sequence.request, Judgeable{step->model, step->step}).first->second;
        if (own.telling != step->step && !std::exchange(own.hasSeveral, true)) own.telling = step->step;
        own.isCompiled |= step->needsReference;
    }
    if (step->needsReference) compiled_.insert(step->step);
    if (!choices.rows().empty()) addOnce(found_.heard, kOwnLogits);
    ledger_.end();
    addRemarks(found_, step->remarks);
    standIns_ += step->isStandIn ? 1 : 0;
    lastStepOf_[step->model] = step->step;
    stepsSeen_ = step->step + 1;
    return isNews;
}

bool Checker::add(const TraceReader& trace, const std::shared_ptr<const StepRecord>& step) {
    for (const SequenceRecord& sequence : step->sequences) {
        if (sequence.request && ledger_.findRequest(*sequence.request) == nullptr)
            ledger_.addRequest(requestOrStandIn(trace, *sequence.request, found_));
    }
    return add(step, trace.model(step->model),
               trace.session().holdsSequence ? segmentsBefore(trace, step->step) : std::vector<Segment>(), {},
               piecesIn(trace, step->model), [&](int64_t id) { return requestOrStandIn(trace, id, found_).name; });
}

bool Checker::catchUp(const TraceReader& trace, int64_t end, const Progress& progress) {
    bool isNews = false;
    trace.scan({stepsSeen_, end}, [&](const auto& step) {
        report(progress, static_cast<double>(stepsSeen_), static_cast<double>(end));
        isNews |= add(trace, step);
        return true;
    });
    return isNews;
}

void Checker::judgeAnswers(const TraceReader& trace, Verdict& verdict) const {
    for (const auto& [id, lastStep] : lastStepFor_) {
        const Request request = requestOrStandIn(trace, id, verdict);
        const int64_t model = trace.steps()[lastStep].model;
        TokenQuoter quoter(piecesIn(trace, model));
        for (const Rule& rule : allRules()) {
            Outcome outcome =
                rule.checkAnswer == nullptr ? Outcome() : rule.checkAnswer({request, trace.model(model), quoter});
            const bool quotes = quoter.takeQuoted();
            const auto isTold = [&](const Finding& told) {
                return told.rule == rule.name && told.request == request.id && (isError(told) || !foundError(outcome));
            };
            if (!outcome || std::ranges::any_of(verdict.findings, isTold) ||
                isFull(verdict, rule, foundError(outcome) ? kError : kWarning))
                continue;
            verdict.findings.push_back(
                findingOf(rule.name, std::move(*outcome), *trace.recordOrStandIn(lastStep), trace.model(model)));
            verdict.findings.back().quotesInput = quotes;
        }
    }
}

void Checker::noteUnjudged(const TraceReader& trace, const ReferenceCoverage& coverage, bool ofGivenModel,
                           Verdict& verdict) const {
    // Only the program's own steps are verified as it runs, and a given model stands for the trace's first.
    const bool wasAsked = ofGivenModel || (trace.session().verifies && trace.branch() == 0);
    std::vector<int64_t> requests;
    for (const auto& [request, own] : judgeable_) {
        const auto last = coverage.lastOf.find(request);
        const bool isDue = ofGivenModel ? own.model == 0
                                        : wasAsked || (own.isCompiled && trace.branch() == 0 && !coverage.ranOutOfTime);
        if (isDue && (last == coverage.lastOf.end() || last->second < own.telling)) requests.push_back(request);
    }
    const auto excused = std::ranges::find_if(coverage.excused, [&](int64_t step) { return compiled_.contains(step); });
    if (requests.empty() && excused == coverage.excused.end()) return;
    const auto why = verdict.unchecked.find("reference-mismatch");
    const int64_t others = std::ssize(requests) - 1;
    const std::string what = requests.empty() ? fmt::format("step {}", *excused)
                                              : fmt::format("request {}{}", requests[0],
                                                            others > 0 ? " and " + countOf(others, "other") : "");
    markIncomplete(verdict,
                   fmt::format("{}, but it could not check {}{}",
                               wasAsked ? "the reference was asked for" : "a compiled model needs the reference", what,
                               why == verdict.unchecked.end() ? "" : ": " + why->second));
}

Verdict Checker::verdict() const {
    Verdict all = found_;
    all.unchecked["reference-mismatch"] = kNoReference;
    return ordered(std::move(all));
}

Verdict Checker::verdict(const TraceReader& trace, std::span<const ReferenceGap> gaps, bool ofGivenModel) const {
    // With no step left to judge, the damage is the answer.
    if (standIns_ > 0 && standIns_ == stepsSeen_ - trace.steps().first()) trace.record(trace.steps().first());
    Verdict all = found_;
    all.complete = trace.isComplete();
    if (all.complete == false) markIncomplete(all, describeUnclosed());
    if (standIns_ > 0)
        markIncomplete(all, fmt::format("the trace is damaged, and {} could not be read", countOf(standIns_, "step")));
    for (const std::string& why : trace.ending().lost) markIncomplete(all, why);
    addRemarks(all, trace.ending().remarks);
    if (trace.session().keeps == kLatestSteps && trace.steps().first() > 0) {
        markIncomplete(
            all, fmt::format("the steps before step {} were dropped to limit the trace's size, and were not checked",
                             trace.steps().first()));
    }
    if (gaps.empty()) all.unchecked["reference-mismatch"] = kNoReference;
    const ReferenceCoverage coverage = gaps.empty() ? ReferenceCoverage() : judgeReference(trace, gaps, all);
    settleSuspicions(all, coverage);
    traceNonFinite(trace, all);
    noteUnjudged(trace, coverage, ofGivenModel, all);
    judgeAnswers(trace, all);
    hearWitnesses(trace, all);
    return ordered(std::move(all));
}

Verdict checkTrace(const TraceReader& trace, const std::optional<std::vector<ReferenceGap>>& gaps,
                   const Progress& progress) {
    if (storesVerdict(trace.session())) {
        Verdict stored = storedIn(trace);
        if (!gaps || std::ranges::count(stored.findings, "reference-mismatch", &Finding::rule) > 0) return stored;
        stored.unchecked.erase("reference-mismatch");
        if (judgeReference(trace, *gaps, stored).judged.empty())
            markIncomplete(stored, "the reference was asked for, but it could not check any step in this trace");
        return ordered(std::move(stored));
    }
    Checker checker;
    checker.catchUp(trace, std::ssize(trace.steps()), progress);
    return checker.verdict(trace, gaps ? *gaps : referenceGaps(trace), gaps.has_value());
}

const Finding* leadingFinding(const Verdict& verdict) {
    const auto error = std::ranges::find_if(verdict.findings, isError);
    return error != verdict.findings.end() ? &*error : verdict.findings.empty() ? nullptr : verdict.findings.data();
}

Verdict verdictOn(Verdict verdict, const std::set<int64_t>& requests) {
    const auto isOthers = [&](const Finding& each) { return each.request && !requests.contains(*each.request); };
    if (const size_t count = std::erase_if(verdict.findings, isOthers); count > 0)
        verdict.remarks.push_back(
            fmt::format("this leaves out {} about other requests", countOf(static_cast<int64_t>(count), "finding")));
    return verdict;
}

}  // namespace genscope
