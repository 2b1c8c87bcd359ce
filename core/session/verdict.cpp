#include "core/session/verdict.h"

#include <algorithm>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// Whether the run's verdict has it already: from the branch that this one left, or from another rank of its group.
bool isKnown(const Finding& finding, const Finding& known, int64_t firstOwnStep, bool isOfGroup) {
    if (known.rule != finding.rule || known.step != finding.step || known.severity != finding.severity) return false;
    return known.trace == finding.trace ? finding.step < firstOwnStep : isOfGroup && known.follows == finding.follows;
}

/// Ranks take the same steps, so the best of them stands for all.
void addCoverage(Verdict& run, const Coverage& own, bool isOfRank) {
    Coverage& all = run.reference ? *run.reference : run.reference.emplace();
    if (!isOfRank) {
        all = {all.steps + own.steps, all.judged + own.judged, std::max(all.tolerance, own.tolerance)};
    } else if (own.judged >= all.judged) {
        all = own;
    }
}

void addLine(Verdict& run, Verdict own, const TraceReader& trace, const Members& members) {
    const std::string name = members.all().size() > 1 ? trace.path().filename().string() : "";
    const int64_t firstOwnStep = std::ranges::find(trace.branches(), trace.branch(), &Branch::id)->firstStep;
    std::set<std::string> group;
    for (const auto& rank : members.groupOf(trace)) group.insert(rank->path().filename());
    const int64_t earlier = std::ssize(run.findings);
    for (Finding& finding : own.findings) {
        finding.branch = trace.branch();
        finding.trace = name;
        if (trace.session().rank) finding.rank = trace.session().rank;
        const auto isSame = [&](const Finding& known) {
            return isKnown(finding, known, firstOwnStep, group.contains(known.trace));
        };
        if (std::none_of(run.findings.begin(), run.findings.begin() + earlier, isSame))
            run.findings.push_back(std::move(finding));
    }
    run.unchecked.merge(own.unchecked);
    if (own.reference) addCoverage(run, *own.reference, trace.session().rank.has_value());
    for (const auto list : {&Verdict::remarks, &Verdict::heard, &Verdict::notes}) {
        for (const std::string& line : own.*list) addOnce(run.*list, line);
    }
    if (run.complete != false) run.complete = own.complete;
    for (const std::string& why : own.lost) markIncomplete(run, name.empty() ? why : "in " + name + ", " + why);
}

}  // namespace

bool isAllowed(const Finding& finding, std::span<const std::string> allowed) {
    return std::ranges::count(allowed, finding.rule) > 0 || std::ranges::count(allowed, finding.follows) > 0;
}

Standing standingOf(const Verdict& verdict, std::span<const std::string> allowed) {
    const auto counts = [&](const Finding& finding) { return isError(finding) && !isAllowed(finding, allowed); };
    if (std::ranges::any_of(verdict.findings, counts)) return Standing::Errors;
    return verdict.complete == false ? Standing::Incomplete : Standing::Clean;
}

const char* nameOf(Standing standing) {
    return standing == Standing::Clean ? "clean" : standing == Standing::Errors ? "errors" : "incomplete";
}

RunJudge::Line& RunJudge::lineOf(const std::shared_ptr<TraceReader>& member, int64_t branch) {
    Line& line = lines_[{member->path(), branch}];
    if (!line.trace)
        line.trace = branch == member->branch() ? member : std::make_shared<TraceReader>(member->path(), branch);
    if (member->isOwn()) line.trace->takeAsComplete();
    return line;
}

Verdict RunJudge::judge(Line& line, const Progress& progress) const {
    const TraceReader& trace = *line.trace;
    const bool isHeld = reference_ && !trace.steps().empty();
    if (storesVerdict(trace.session()))
        return checkTrace(trace, isHeld ? std::optional(reference_(trace)) : std::nullopt);
    line.checker.catchUp(trace, std::ssize(trace.steps()), progress);
    Verdict verdict = line.checker.verdict(trace, isHeld ? reference_(trace) : referenceGaps(trace), isHeld);
    // A process that called no model left no rule unchecked.
    if (trace.steps().empty()) verdict.unchecked.clear();
    return verdict;
}

Verdict RunJudge::verdict(const Progress& progress, const Verdict* ofFirst) {
    Verdict run;
    for (const auto& member : members_.all()) {
        for (const Branch& branch : member->branches()) {
            if (onlyTheirBranches_ && branch.id != member->branch()) continue;
            Line& line = lineOf(member, branch.id);
            const bool isGiven = ofFirst != nullptr && line.trace == members_.first();
            line.verdict = isGiven ? *ofFirst : judge(line, progress);
            addLine(run, line.verdict, *line.trace, members_);
            line.trace->disconnect();
        }
    }
    std::ranges::stable_sort(run.findings, {}, [](const Finding& each) { return std::pair(each.branch, each.step); });
    std::set<Ranks> groups;
    for (const auto& member : members_.all()) {
        if (!storesVerdict(member->session())) groups.insert(members_.groupOf(*member));
    }
    for (const Ranks& group : groups) judgeRanks(group, run);
    for (const std::string& why : members_.missing()) markIncomplete(run, why);
    // What one line could not check, another may have found.
    for (const Finding& finding : run.findings) run.unchecked.erase(finding.rule);
    members_.disconnect();
    return run;
}

void RunJudge::refresh() {
    members_.refresh();
    for (auto& entry : lines_) entry.second.trace->refresh();
}

std::shared_ptr<TraceReader> RunJudge::traceOf(const Finding& finding) const {
    const auto found = std::ranges::find(members_.all(), finding.trace,
                                         [](const auto& each) { return each->path().filename().string(); });
    const auto& member = found == members_.all().end() ? members_.first() : *found;
    return lines_.at({member->path(), finding.branch}).trace;
}

int64_t RunJudge::stepCount() const {
    int64_t count = 0;
    std::map<std::string, int64_t> longest;  // by group
    for (const auto& entry : lines_) {
        const TraceReader& trace = *entry.second.trace;
        const int64_t own = onlyTheirBranches_
                                ? trace.steps().numbers().size()
                                : std::ranges::count(trace.steps(), trace.branch(), &StepOutline::branch);
        int64_t& most = longest[trace.session().group];
        count += trace.session().rank ? std::max<int64_t>(own - most, 0) : own;
        if (trace.session().rank) most = std::max(most, own);
    }
    return count;
}

void RunJudge::requireSteps(bool mayBeLost) const {
    const auto isBlank = [&](const auto& each) {
        return each->steps().empty() && (!mayBeLost || each->ending().lost.empty());
    };
    if (std::ranges::all_of(members_.all(), isBlank)) members_.first()->requireSteps();
}

}  // namespace genscope
